# Declarations of ecore/_native/replay/*.hpp, where each name is explained.

from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t
from libcpp cimport bool
from libcpp.optional cimport optional
from libcpp.string cimport string
from libcpp.string_view cimport string_view
from libcpp.vector cimport vector

from ecore._frames cimport FrameLayout, FrameStore


cdef extern from "random.hpp" namespace "ecore" nogil:
    cdef cppclass Random:
        uint64_t state[4]

cdef extern from "segment_tree.hpp" namespace "ecore" nogil:
    cdef cppclass SumTree:
        double root()
        const double* leaves()

cdef extern from "replay/buffer.hpp" namespace "ecore::replay" nogil:
    ctypedef uint32_t Slot
    const Slot kNoSlot

    cdef enum class Draw:
        independent, stratified, distinct
    cdef enum class Sampler:
        uniform, prioritized, episodes
    cdef enum class Goal:
        future, final, episode

    cdef cppclass Stream:
        int64_t clock
        Slot last
        uint8_t open, next_row

    cdef cppclass Leaf:
        size_t bytes
        FrameLayout frames
        bool compress

    cdef cppclass Input:
        const uint8_t* data
        size_t stride
        const uint8_t* at(size_t row)
        bool flag(size_t row)
        int64_t integer "get<int64_t>"(size_t row)

    cdef cppclass Column:
        size_t offset, value_bytes
        FrameStore* frames

    cdef cppclass Columns:
        size_t size()
        const Column& operator[](size_t index)
        size_t stride()
        size_t header()
        bool is_next_obs(size_t index)

    cdef cppclass StepTable:
        size_t size()
        uint8_t* data()
        int64_t handle(Slot slot)
        size_t slot_of(int64_t handle)
        Slot find(int64_t handle)
        Slot find_live(int64_t handle) except +
        void resize(size_t size) except +
        uint32_t first_generation
        int64_t next_serial

    cdef cppclass Priorities:
        const double* values()
        SumTree& masses()
        double least()

    cdef cppclass ChannelOptions:
        Sampler sampler
        Draw draw
        double alpha, epsilon
        bool initial_is_stored_max, normalize_over_batch

    cdef cppclass Channel:
        ChannelOptions options
        bool prioritized()
        Priorities& priorities(bool pinned_only)
        double priority(Slot slot)
        double limit, max_seen
        int64_t batches

    cdef cppclass PrioritizedEviction:
        vector[int64_t] candidates(Random& random, size_t count) except +

    cdef cppclass Episodes:
        Slot newest(Slot slot)

    cdef cppclass WaitingRoom:
        size_t size(size_t stream)
        uint8_t* row(size_t stream, size_t i)

    cdef cppclass Options:
        size_t capacity, num_envs
        vector[Leaf] obs, others
        vector[ChannelOptions] channels
        double gamma
        bool next_step_autoreset, snapshots
        int duration_column
        bool demonstrations
        double bonus
        bool bonus_is_relative
        size_t eviction_candidates, eviction_channel
        double eviction_alpha
        bool hindsight
        Goal goal_strategy
        double relabel_probability
        int return_column, score_column
        double score_floor, score_exponent
        bool scored()
        bool whole_episodes()

    cdef cppclass Counters:
        int64_t inserts, samples, cuts, joins

    cdef cppclass Buffer:
        Buffer(const Options& options) except +
        size_t num_pinned()
        size_t num_waiting()
        size_t nbytes()
        void set_snapshot(Slot slot, string bytes)
        void clear() except +
        Options options
        Columns columns
        StepTable table
        vector[Stream] streams
        vector[Channel] channels
        optional[PrioritizedEviction] eviction
        optional[Episodes] episodes
        optional[WaitingRoom] waiting
        vector[string] snapshots
        Random random
        Counters counters
        Slot cursor
        uint64_t clears

cdef extern from "replay/writing.hpp" namespace "ecore::replay" nogil:
    cdef cppclass Steps:
        size_t count, width
        const int64_t* env_ids
        bool pinned, may_hold_resets
        Input* columns
        Input* priorities
        Input reward, terminated, truncated, episode_end, first, clock, targets
        const string_view* snapshots
        size_t env(size_t row)
        size_t stream(const Buffer& buffer, size_t row)

    void check(Buffer& buffer, Steps& steps) except +
    void write(
        Buffer& buffer, const Steps& steps, size_t begin, size_t end, int64_t* handles
    ) except +
    void end_episode(Stream& stream)
    void replace(Buffer& buffer, Steps& steps, int64_t* handles) except +
    size_t set_columns(Buffer& buffer, const Steps& steps) except +
    double check_priorities(
        const Buffer& buffer, const Channel& channel, const Input& given, size_t count,
        const char* name,
    ) except +
    size_t update_priorities(
        Buffer& buffer, size_t channel, const int64_t* handles, const Input& given, size_t begin,
        size_t end, double bonus,
    ) except +

cdef extern from "replay/admission.hpp" namespace "ecore::replay" nogil:
    cdef cppclass FinishedEpisode:
        size_t stream, begin, length
        bool pinned, admitted
        double score, bootstrap

    cdef cppclass Admission:
        void begin(Buffer& buffer, vector[size_t] streams) except +
        void find_finished() except +
        void copy(const FinishedEpisode& episode, const Outputs& out) except +
        void finish(int64_t* handles, size_t count) except +
        void discard() except +
        void undo()
        vector[FinishedEpisode] finished

cdef extern from "replay/sampling.hpp" namespace "ecore::replay" nogil:
    void draw(
        Buffer& buffer, size_t channel, bool pinned_only, double beta, int64_t* slots,
        float* weights, size_t count,
    ) except +
    size_t draw_goals(
        Buffer& buffer, const int64_t* slots, size_t count, int64_t* positions, int64_t* starts,
        int64_t* goals,
    )

cdef extern from "replay/reading.hpp" namespace "ecore::replay" nogil:
    cdef enum Output:
        kRewardOutput, kTerminatedOutput, kTruncatedOutput, kFirstOutput, kPinnedOutput
        kValidOutput, kRelabeledOutput, kStepsOutput, kDiscountOutput, kWeightOutput
        kHandleOutput, kStepHandleOutput, kPriorityOutput, kStepRewardsOutput, kColumnsOutput

    cdef cppclass Outputs:
        uint8_t** arrays

    cdef cppclass Reading:
        size_t channel, n_step
        double gamma
        size_t length, burn_in
        bool cross_episodes

    cdef cppclass EpisodeSummary:
        int64_t handle, length
        double total_reward, score
        bool finished

    void read(
        const Buffer& buffer, const Reading& reading, const int64_t* slots, size_t begin,
        size_t end, const Outputs& out,
    ) except +
    vector[Slot] slots_by_age(const Buffer& buffer) except +
    vector[EpisodeSummary] summarize_episodes(const Buffer& buffer) except +

cdef extern from "replay/loading.hpp" namespace "ecore::replay" nogil:
    void load_waiting(Buffer& buffer, uint8_t* rows, size_t count) except +
    void load_steps(Buffer& buffer) except +
    void load_episodes(Buffer& buffer, const uint32_t* labels) except +
    void load_priorities(
        Buffer& buffer, size_t channel, size_t first, const double* priorities,
        const double* masses, size_t count,
    ) except +
