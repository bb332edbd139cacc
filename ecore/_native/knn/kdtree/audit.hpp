// Chooses the plan of the searches for one k, so that they find a given share of the neighbours.
//
// A few queries, picked at random, are answered exactly, and their neighbours' marks are kept. The
// plan is the boldest that would have lost no more of those than it may. That errs on the safe
// side: marks are shares of the final k-th distance, and a search's own bound is never below that.
// Layout: the latest neighbours' marks, oldest first. Complexity: O(their number) for a new plan.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <utility>
#include <vector>

#include "base/random.hpp"
#include "knn/kdtree/layout.hpp"
#include "knn/kdtree/plan.hpp"

namespace ecore::knn::kdtree {

class Audit {
 public:
  // One query's neighbours are much alike, so more than these would add little evidence.
  static constexpr size_t kMaxNeighbors = 16;

  struct Neighbor {
    int64_t slot;
    Marks marks;
    bool repeated = false;  // Whether one of the last few queries noted had it too.
  };

  // Needs a recall below 1.
  Audit(size_t k, double recall, const Shape& shape)
      : k_(k),
        loss_(kShareOfLoss * (1 - recall)),
        window_(static_cast<size_t>(std::clamp(kMissesInWindow / loss_, 1024.0, 32768.0))),
        has_signs_(shape.sign_rows > 0) {
    for (size_t check = 0; check <= check_after(shape.stages); ++check) checks_.push_back(check);
  }

  size_t k() const { return k_; }
  size_t nbytes() const { return neighbors_.capacity() * sizeof(Neighbor); }
  // A byte read by way of coarse codes takes about half as long again as one by way of signs.
  const Plan& plan() const { return plan(2 * sign_bytes_ < 3 * coarse_bytes_); }
  const Plan& plan(bool by_signs) const { return by_signs ? by_signs_ : by_coarse_codes_; }
  bool may_miss() const { return plan().by_signs || plan().most != kExact.most; }

  // Whether the next query is to be answered exactly. At first all are, and in the end few.
  bool picks(Random& random) {
    // Hard queries come in runs, so too many misses bring the next few audits forward.
    const size_t pace = alerts_ > 0 ? kAlertPace : 1;
    if (wait_ >= pace) {
      wait_ -= pace;
      return false;
    }
    alerts_ -= alerts_ > 0;
    // The waits vary, so as not to fall in step with the queries, but none is long.
    const size_t gap = std::min(++picked_ / 8, k_ < 4 ? kMaxGap / 2 : kMaxGap);
    wait_ = gap / 2 + random.below(gap + 1);
    return true;
  }

  // Whether a query's k-th squared distance is unlike those of the last queries picked. A sudden
  // change shows here first, so such a query is answered again, exactly. At 0, none can be missed.
  bool is_odd(double farthest) const {
    return farthest > kOddFactor * most_farthest_ ||
           (farthest > 0 && kOddFactor * farthest < least_farthest_);
  }

  // Takes the marks of a picked query's neighbours, and its k-th squared distance.
  void note(const std::vector<Neighbor>& neighbors, double farthest) {
    farthest_[noted_++ % farthest_.size()] = farthest;
    least_farthest_ = HUGE_VAL;
    most_farthest_ = 0;
    for (const double recent : farthest_) {
      if (recent > 0) least_farthest_ = std::min(least_farthest_, recent);
      most_farthest_ = std::max(most_farthest_, recent);
    }
    const bool too_many = notice_misses(neighbors);
    keep(neighbors);
    if (too_many || noted_ % kAuditsPerPlan == 0) choose_plans();
  }

  // An odd query was not picked at random, so it may only make the plan more careful.
  void note_odd(const std::vector<Neighbor>& neighbors) {
    if (!notice_misses(neighbors)) return;
    keep(neighbors);
    choose_plans();
  }

  // Whether the query just noted should be searched under both plans, to compare their costs.
  bool wants_trial() const {
    return by_signs_.by_signs && noted_ % (noted_ < 256 ? 2 : kAuditsPerTrial) == 0;
  }

  void note_trial(uint64_t coarse_bytes, uint64_t sign_bytes) {
    coarse_bytes_ += coarse_bytes - coarse_bytes_ / 16;
    sign_bytes_ += sign_bytes - sign_bytes_ / 16;
  }

 private:
  static constexpr double kMissesInWindow = 24;
  // Misses come in runs, so a plan keeps some of the allowance in hand for a bad stretch. More
  // of it would buy little: 0.85 reads about a twentieth less on real keys.
  static constexpr double kShareOfLoss = 0.7;
  static constexpr size_t kMinQueries = 64;
  static constexpr size_t kMaxGap = 64;  // The mean number of queries from one audit to the next.
  static constexpr double kAuditsPerMiss = 3;
  // A plan that may lose more than this has shorter alerts, in proportion.
  static constexpr double kLossOfFullAlerts = 0.007;
  static constexpr size_t kAlertPace = 4;
  static constexpr double kUsualLosses = 5;  // One query may lose this many times the mean.
  static constexpr float kShareHeadroom = 0.03f, kMarginHeadroom = 1.2f;
  // The marks at boxes shift most when queries change their kind, and a small shift takes hundreds
  // of queries to show. This much more reads about a fiftieth more.
  static constexpr float kBoxHeadroom = 0.025f;
  static constexpr double kOddFactor = 1.25;
  static constexpr size_t kAuditsPerPlan = 8;
  static constexpr size_t kAuditsPerTrial = 16;
  static constexpr size_t kMinRecent = 96;
  static constexpr size_t kRepeatsWithin = 128;
  inline static const std::vector<size_t> kChecksBySigns = {kBoxCheck, kSignCheck};

  const std::vector<size_t>& checks_of(const Plan& plan) const {
    return plan.by_signs ? kChecksBySigns : checks_;
  }

  bool passes(const Marks& marks, const Plan& plan) const {
    const auto& checks = checks_of(plan);
    return std::all_of(checks.begin(), checks.end(),
                       [&](size_t check) { return marks[check] <= plan.most[check]; });
  }

  // Whether the plan would have lost too many of one query's neighbours. At a low recall many
  // queries lose one, and an alert for each of those would cost more than the plan saves.
  bool notice_misses(const std::vector<Neighbor>& neighbors) {
    const auto is_missed = [&](const Neighbor& one) { return !passes(one.marks, plan()); };
    const auto missed =
        static_cast<size_t>(std::count_if(neighbors.begin(), neighbors.end(), is_missed));
    const double excess =
        static_cast<double>(missed) - kUsualLosses * loss_ * static_cast<double>(neighbors.size());
    if (excess <= 0) return false;
    const double audits = excess * kAuditsPerMiss * std::min(kLossOfFullAlerts / loss_, 1.0);
    alerts_ = std::max(alerts_, static_cast<size_t>(std::ceil(audits)));
    return true;
  }

  void keep(const std::vector<Neighbor>& neighbors) {
    if (neighbors_.size() > window_ + window_ / 4)
      neighbors_.erase(neighbors_.begin(), neighbors_.end() - window_);
    for (Neighbor one : neighbors) {
      const auto is_same = [&](const Neighbor& other) { return other.slot == one.slot; };
      const size_t recent = std::min(neighbors_.size(), kRepeatsWithin);
      one.repeated = std::any_of(neighbors_.end() - recent, neighbors_.end(), is_same);
      neighbors_.push_back(one);
    }
  }

  // How many of the latest `count` neighbours are not repeats.
  size_t fresh(size_t count) const {
    const auto is_new = [](const Neighbor& one) { return !one.repeated; };
    return static_cast<size_t>(std::count_if(neighbors_.end() - count, neighbors_.end(), is_new));
  }

  // How many of them a plan may lose. Similar queries give a key similar marks, so a repeat says
  // nothing about the keys that are yet to come, and earns no allowance.
  double allowed(size_t count) const { return loss_ * static_cast<double>(fresh(count)); }

  void choose_plans() {
    if (noted_ < kMinQueries || neighbors_.empty()) return;
    by_coarse_codes_ = choose(false);
    if (has_signs_) by_signs_ = choose(true);
  }

  // A plan must suit the latest neighbours too, or a change would take a whole window to tell.
  Plan choose(bool by_signs) const {
    Plan plan;
    plan.by_signs = by_signs;
    for (const size_t check : checks_of(plan)) plan.most[check] = 0;
    if (!loosen(plan, neighbors_.size(), allowed(neighbors_.size()))) return kExact;
    for (size_t count = neighbors_.size() / 4; count >= kMinRecent; count /= 4) {
      loosen(plan, count, allowed(count) + 1);
    }
    add_headroom(plan);
    return plan;
  }

  // While queries share their neighbours, a key that fails a check is lost again and again until an
  // audit sees it. Its marks vary little from one such query to the next, so a plan keeps clear of
  // those that it has seen, and the more so the more of the latest neighbours are repeats.
  void add_headroom(Plan& plan) const {
    const size_t count = std::min(neighbors_.size(), kRepeatsWithin);
    const float repeats = 1 - static_cast<float>(fresh(count)) / static_cast<float>(count);
    for (const size_t check : checks_of(plan)) {
      float& most = plan.most[check];
      const float always = check == kBoxCheck ? kBoxHeadroom : 0;
      most = check == kSignCheck ? most + repeats * kMarginHeadroom
                                 : std::min(most + repeats * kShareHeadroom + always, 1.0f);
    }
  }

  // Raises a plan until it loses no more than `allowed` of the latest `count` neighbours. It gives
  // up the worst at each check, then the second worst, and so on. The one that sets a check's level
  // counts as lost, since a new neighbour is as likely to fall above it as below.
  // Returns false if even the worst are too many: there is too little evidence.
  bool loosen(Plan& plan, size_t count, double allowed) const {
    const auto& checks = checks_of(plan);
    const size_t ranks = std::min(static_cast<size_t>(allowed) + 1, count);
    std::vector<std::vector<Ranked>> worst;
    for (const size_t check : checks) worst.push_back(worst_at(check, count, ranks));
    std::vector<size_t> lost;
    size_t rank = 0;
    for (; rank < ranks; ++rank) {
      for (const auto& ranked : worst) {
        const size_t neighbor = ranked[rank].second;
        if (std::find(lost.begin(), lost.end(), neighbor) == lost.end()) lost.push_back(neighbor);
      }
      if (static_cast<double>(lost.size()) > allowed) break;
    }
    for (size_t i = 0; i < checks.size(); ++i) {
      plan.most[checks[i]] = std::max(plan.most[checks[i]], worst[i][rank ? rank - 1 : 0].first);
    }
    return rank > 0;
  }

  using Ranked = std::pair<float, size_t>;  // A mark, and whose it is.

  std::vector<Ranked> worst_at(size_t check, size_t count, size_t ranks) const {
    std::vector<Ranked> worst;
    for (size_t i = neighbors_.size() - count; i < neighbors_.size(); ++i) {
      const Ranked one{neighbors_[i].marks[check], i};
      if (worst.size() == ranks && one.first <= worst.back().first) continue;
      worst.insert(std::upper_bound(worst.begin(), worst.end(), one, std::greater<>()), one);
      if (worst.size() > ranks) worst.pop_back();
    }
    return worst;
  }

  size_t k_;
  double loss_;
  size_t window_;
  bool has_signs_;
  std::vector<size_t> checks_;  // Those of a plan that reads coarse codes.
  std::vector<Neighbor> neighbors_;
  size_t picked_ = 0, noted_ = 0;
  size_t wait_ = 0;    // The queries until the next audit.
  size_t alerts_ = 0;  // The audits that are to come kAlertPace times sooner.
  std::array<double, 128> farthest_{};
  double least_farthest_ = 0, most_farthest_ = 0;
  Plan by_coarse_codes_, by_signs_;
  uint64_t coarse_bytes_ = 0, sign_bytes_ = 0;  // That recent trials read.
};

}  // namespace ecore::knn::kdtree
