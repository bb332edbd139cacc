// Chooses between the tree and a device for each call, from its size and from what calls have cost.
//
// Layout: calls of about the same size form a class, which keeps each route's last few costs.
// A route that is behind on the writes, or not yet started, has a debt. It is taken once the time
// that it would have saved reaches that debt, so a wrong guess about the future costs at most
// twice the right one. The slower route is tried again now and then, within a small budget.
// Invariant: nothing here allocates or reads a clock. All costs are in seconds.
// Complexity: O(kClasses) a call.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

namespace ecore::knn::routing {

// One call's size. The last five are sums over its tables.
struct Work {
  double dim = 0, k = 0, tables = 0;
  double queries = 0;
  double keys = 0;
  double pairs = 0;          // Of a query and a key.
  double tree_behind = 0;    // The changed keys that the tree has not seen.
  double device_behind = 0;  // The same for the device.
};

class Chooser {
 public:
  // Whether the device should answer. Report the cost of whichever route then does.
  bool prefers_device(const Work& work, bool device_is_able) {
    // One burst, such as the first filling, says nothing about the writes to come.
    const double writes = std::min(writes_, earlier_writes_);
    earlier_writes_ = writes_;
    writes_ = 0;
    work_ = work;
    Class& alike = classes_[current_ = class_of(work, writes)];
    if (!device_is_able) return false;

    const double ratio = alike.device.count < 2 ? std::min(best_ratio_, alike.device.least(1))
                                                : alike.device.least(1);
    const double searching = modelled_search(work);
    const double device = ratio * (searching + modelled_upload(work, writes));
    const double tree = alike.tree.least(0) * work.queries + tree_write_seconds() * writes;
    const double device_debt = start_cost_ + modelled_upload(work, work.device_behind) -
                               modelled_upload(work, std::min(writes, work.device_behind));
    const double tree_debt = tree_write_seconds() * std::max(0.0, work.tree_behind - writes);

    if (device * kMargin < tree) {
      device_credit_ += tree - device;
      if (device_credit_ < device_debt - tree_debt) return false;
      return !alike.may_retry(device, tree + tree_debt);
    }
    device_credit_ = std::max(0.0, device_credit_ - kNegligibleShare * tree);
    tree_credit_ += std::max(0.0, device - tree);
    if (is_started() && tree_credit_ < tree_debt - device_debt) return true;
    const bool has_a_chance = is_started() && best_ratio_ * searching < 2 * tree;
    return has_a_chance && alike.may_retry(tree, device + device_debt);
  }

  // The cost of the search alone, after the tree caught up.
  void tree_took(double seconds) {
    if (assumed_pair_seconds_ > 0) seconds = assumed_pair_seconds_ * work_.pairs;
    classes_[current_].tree.add(seconds / work_.queries);
    tree_credit_ = 0;
    tree_in_use_ = true;
  }

  // The cost of the whole trip, with its upload.
  void device_took(double seconds) {
    const double modelled = modelled_search(work_) + modelled_upload(work_, work_.device_behind);
    classes_[current_].device.add(seconds / modelled);
    best_ratio_ = std::min(best_ratio_, seconds / modelled);
    device_credit_ = start_cost_ = 0;
    tree_in_use_ = false;
  }

  // The device holds nothing, and must promise to save this much before it is asked. With
  // infinity, it never is.
  void set_start_cost(double seconds) {
    start_cost_ = seconds;
    device_credit_ = 0;
  }

  void note_writes(size_t count) { writes_ += static_cast<double>(count); }

  void tree_updated(size_t count, double seconds) {
    update_seconds_ = update_seconds_ * kKeptShare + seconds;
    updated_keys_ = updated_keys_ * kKeptShare + static_cast<double>(count);
  }

  // From now on these stand for the tree's measured costs, so that no clock decides a test.
  void assume_tree_costs(double pair_seconds, double write_seconds) {
    assumed_pair_seconds_ = pair_seconds;
    assumed_write_seconds_ = write_seconds;
  }

  // Whether the tree answered the last call, and so should follow the writes as they come.
  bool tree_in_use() const { return tree_in_use_; }

 private:
  static constexpr size_t kClasses = 64;
  static constexpr double kMargin = 1.05;  // A near tie leaves the device to the user's model.
  // A device that would save less than this share of all searching is never started.
  static constexpr double kNegligibleShare = 0.01;
  static constexpr double kRetryShare = 0.02;  // Of a class's time, for trying its slower route.
  static constexpr double kKeptShare = 0.99;

  // The least of the last three costs, so that one interrupted call misleads no later one.
  struct Costs {
    std::array<double, 3> last{};
    size_t count = 0;

    void add(double cost) { last[count++ % last.size()] = cost; }
    double least(double if_none) const {
      const size_t known = std::min(count, last.size());
      return known ? *std::min_element(last.begin(), last.begin() + known) : if_none;
    }
  };

  struct Class {
    uint64_t key = 0;
    Costs tree;    // Seconds a query. A tree that was never timed looks free, and so is tried.
    Costs device;  // As multiples of the modelled cost.
    double budget = 0;

    bool may_retry(double faster, double slower) {
      budget += kRetryShare * faster;
      if (budget < slower) return false;
      budget = 0;
      return true;
    }
  };

  // The model is a guess at a fast card. It says when a device is worth a first try, and how
  // costs scale within a class. Measured ratios to it decide everything else.
  static double modelled_search(const Work& work) {
    const double launching = 120e-6 + 70e-6 * work.tables;
    // FAISS selects with one block of threads a query, however few queries there are.
    const double reading = work.keys * (0.5e-9 + 4e-12 * work.dim);
    const double multiplying = work.pairs * (12e-12 + 0.1e-12 * work.dim);
    const double scoring = work.queries * (work.k + 5) * (30e-9 + 0.3e-9 * work.dim);
    return launching + reading + multiplying + scoring;
  }

  // Scattered rows take two copies each, until sending every row is cheaper.
  static double modelled_upload(const Work& work, double rows) {
    return std::min(rows * 6e-6, work.keys * (50e-9 + 4e-9 * work.dim));
  }

  static uint64_t bit_width(double number) {
    uint64_t bits = 0;
    for (auto rest = static_cast<uint64_t>(number); rest > 0; rest >>= 1) ++bits;
    return bits;
  }

  size_t class_of(const Work& work, double writes) {
    uint64_t key = bit_width(writes) / 2;
    for (const double size : {work.tables, work.queries, work.keys, work.k}) {
      key = key << 8 | bit_width(size);
    }
    if (classes_[current_].key == key) return current_;
    for (size_t i = 0; i < kClasses; ++i) {
      if (classes_[i].key == key) return i;
    }
    const size_t oldest = made_++ % kClasses;
    classes_[oldest] = Class();
    classes_[oldest].key = key;
    return oldest;
  }

  bool is_started() const { return start_cost_ == 0; }
  double tree_write_seconds() const {
    if (assumed_write_seconds_ > 0) return assumed_write_seconds_;
    return update_seconds_ / std::max(updated_keys_, 1.0);
  }

  std::array<Class, kClasses> classes_;
  size_t current_ = 0, made_ = 0;
  Work work_;
  double start_cost_ = 0;
  double device_credit_ = 0, tree_credit_ = 0;  // What each would have saved since it last ran.
  double best_ratio_ = 1;
  double writes_ = 0, earlier_writes_ = 0;  // Since the last call, and just before it.
  double update_seconds_ = 0, updated_keys_ = 0;
  double assumed_pair_seconds_ = 0, assumed_write_seconds_ = 0;  // At 0, they are measured.
  bool tree_in_use_ = true;
};

}  // namespace ecore::knn::routing
