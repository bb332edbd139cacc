# Declarations of ecore/_native/replay/*.hpp, where each name is explained.
# A Buffer is opaque here: the bindings only call functions on it.
# Cython does not guard the copies that it makes of C++ objects, and a failed one ends the process.
# So a binding never returns a container, or converts one from Python: it fills one by reference.

from libc.stdint cimport int8_t, int64_t, uint8_t, uint32_t, uint64_t
from libcpp cimport bool
from libcpp.string cimport string
from libcpp.string_view cimport string_view
from libcpp.vector cimport vector

from ecore._fields.entries cimport BlobStore


cdef extern from "replay/frames/frame_store.hpp" namespace "ecore::replay" nogil:
    ctypedef uint32_t FrameId
    const size_t kPieceBytes "ecore::replay::frame_patch::kPieceBytes"
    const FrameId kFirstPatch "ecore::replay::FramePool::kFirstPatch"
    const size_t kMaxDepth "ecore::replay::FramePool::kMaxDepth"

    cdef enum Pixels "ecore::replay::residuals::Pixels":
        pass

    cdef struct Picture "ecore::replay::residuals::Picture":
        Pixels pixels
        size_t row, column

    cdef struct FrameLayout:
        Picture picture
        size_t outer
        size_t stack
        size_t inner

    cdef cppclass ChangedRows "ecore::ChangedRows":
        void take(size_t rows, uint64_t* out) except +

    cdef cppclass FramePool:
        ChangedRows changed_whole, changed_patches
        size_t all_patch_bytes()
        size_t frame_bytes()
        size_t num_whole_slots()
        size_t num_patch_slots()
        const uint8_t* whole_slots()
        FrameId patch_base(size_t slot)
        uint32_t patch_codec(size_t slot)
        size_t patch_bytes(size_t slot)
        const uint8_t* patch_data(size_t slot)
        void load_whole(const uint8_t* frame) except +
        void load_patch(FrameId base, uint32_t codec, const uint8_t* patch, size_t bytes) except +
        void link_loaded() except +

    cdef cppclass FrameStore:
        FramePool& pool()
        size_t num_streams()
        size_t stream_words()
        void save_stream(size_t stream, uint32_t* words)
        void load_stream(size_t stream, const uint32_t* words) except +

cdef extern from "replay/options.hpp" namespace "ecore::replay" nogil:
    cdef enum class Autoreset:
        unstated, next_step, same_step, disabled

    cdef cppclass Leaf:
        size_t bytes
        FrameLayout frames
        bool compress, any_length

    cdef cppclass Settings:
        void set_number(const char* name, double number) except +
        void set_word(const char* name, const char* word) except +

    cdef cppclass Options:
        size_t capacity, num_envs
        vector[Leaf] obs, others
        double gamma
        Autoreset autoreset
        bool links_matter
        vector[Settings] samplers, policies
        string directory
        int reward_column, duration_column, return_column, score_column

cdef extern from "replay/remote_environments.hpp" namespace "ecore::replay" nogil:
    const uint32_t kPinned, kNoSlot

    cdef enum InputName:
        kRewardInput, kTerminatedInput, kTruncatedInput, kEpisodeEndInput, kFirstInput
        kHasFinalObsInput, kFrameNumberInput, kTargetInput, kColumnsInput

    cdef enum Trait:
        kMayHoldResets, kHasNoInfo, kVetted

    cdef cppclass Input:
        const uint8_t* data
        size_t stride, bytes
        bool any_length
        const uint8_t* at(size_t row)
        string_view view(size_t row)

    cdef cppclass Steps:
        void open(const Options& options) except +
        size_t env(size_t row)
        uint32_t end_flags(size_t row)
        vector[Input] inputs
        size_t first_final_obs, first_priority, count, width
        vector[int64_t] env_ids
        bool has_env_axis, pinned
        uint8_t traits
        vector[string_view] snapshots

    cdef cppclass ValueChecks:
        ValueChecks(const Options& options) except +
        void check(Steps& steps) except +
        void check_keys(const Steps& steps) except +
        double check_priorities(size_t channel, const Input&, const Steps&, const char*) except +

    cdef cppclass Stream:
        pass

    cdef cppclass RemoteEnvironments:
        Options options
        void check(Steps& steps) except +
        void mark_resets(const Steps& steps, int8_t* marks) except +
        void note_rows(const Steps& steps)
        void note_ending(const Steps& steps)

    bool reports_reset(const Steps& steps, size_t row)
    bool may_be_lost_life(const Steps& steps, size_t row)

cdef extern from "replay/writing.hpp" namespace "ecore::replay" nogil:
    cdef cppclass Counters:
        int64_t inserts, samples, cuts

    cdef cppclass Buffer:
        Buffer(const Options& options, const uint64_t* seed) except +
        size_t size()
        size_t num_pinned()
        size_t num_waiting()
        size_t nbytes()
        Counters counts()
        uint64_t clears()
        bool take_overflow()
        void clear() except +
        void leave_files_to_parent()
        void expect_scan(bool scanning)

    void check(Buffer&, Steps&) except +
    void check_against_streams(Buffer&, const Steps&) except +
    void require_unmixed_streams(Buffer&) except +
    void write(Buffer&, const Steps&, size_t begin, size_t end, int64_t* handles) except +
    void skip(Buffer&, const Steps&)
    void end_episodes(Buffer&, const Steps&) except +
    void expect_row(Buffer&, size_t env, bool is_reset) except +
    void replace(Buffer&, const Steps&, int64_t* handles) except +
    size_t set_columns(Buffer&, const Steps&, size_t begin, size_t end) except +
    size_t update_priorities(
        Buffer&, size_t channel, const int64_t* handles, const double* given, double bonus,
        size_t begin, size_t end,
    ) except +

cdef extern from "replay/reading.hpp" namespace "ecore::replay" nogil:
    cdef enum Output:
        kRewardOutput, kTerminatedOutput, kTruncatedOutput, kFirstOutput, kPinnedOutput
        kValidOutput, kRelabeledOutput, kStepsOutput, kEnvIdOutput, kDiscountOutput
        kWeightOutput
        kHandleOutput, kStepHandleOutput, kPriorityOutput, kStepRewardsOutput, kColumnsOutput

    cdef cppclass Outputs:
        uint8_t** arrays

    cdef cppclass SequenceShape:
        size_t length, burn_in
        bool cross_episodes
        size_t span()

    cdef cppclass ReadOptions:
        size_t channel, n_step
        double gamma
        const int64_t* window_lengths
        SequenceShape sequence
        bool pad_with_edge

    size_t longest_window(const Buffer&, const int64_t* slots, size_t count, size_t limit)
    void read(
        const Buffer&, const ReadOptions&, const int64_t* slots, size_t begin, size_t end,
        size_t item_bytes, const Outputs& out,
    ) except +

cdef extern from "replay/read_ahead.hpp" namespace "ecore::replay" nogil:
    bool seems_cold(Buffer&, const int64_t* slots, size_t count, const Outputs& out)
    void start_reads(
        const Buffer&, const ReadOptions&, const int64_t* slots, size_t begin, size_t end,
        const Outputs& out,
    ) except +
    void start_lookups(Buffer&, const int64_t* handles, size_t count) except +

cdef extern from "replay/policies/admission.hpp" namespace "ecore::replay" nogil:
    cdef cppclass FinishedEpisode:
        size_t env, length
        bool pinned, admitted
        double score, bootstrap

    cdef cppclass Admission:
        void begin_write(Buffer& buffer, const Steps& steps) except +
        void begin_ending(Buffer& buffer, const Steps& steps) except +
        void note_progress()
        void find_finished() except +
        void copy(const FinishedEpisode& episode, const Outputs& out) except +
        void finish(int64_t* handles, size_t count) except +
        void discard() except +
        void undo()
        vector[FinishedEpisode] finished

cdef extern from "replay/sampling.hpp" namespace "ecore::replay" nogil:
    cdef cppclass DrawOptions:
        size_t count
        double beta
        bool pinned_only
        int64_t pinned_rows
        size_t newest
        SequenceShape full

    cdef cppclass UndoableDraw:
        void draw(Buffer&, size_t channel, const DrawOptions&, int64_t* slots, float*) except +
        size_t choose_goals(const int64_t* slots, int64_t* positions, int64_t*, int64_t*)
        void undo()

cdef extern from "replay/runs.hpp" namespace "ecore::replay" nogil:
    vector[int64_t] list_runs(const Buffer&, int64_t* handles) except +

cdef extern from "replay/queries.hpp" namespace "ecore::replay" nogil:
    cdef struct PriorityStats:
        size_t count
        double total_mass, least, max_seen

    cdef struct EpisodeSummary:
        int64_t handle, length
        double total_reward, score
        bool finished

    void list_handles(const Buffer&, size_t count, int64_t* handles) except +
    void find_live(const Buffer&, const int64_t* handles, size_t count, char* live)
    void find_slots(const Buffer&, const int64_t* handles, size_t count, int64_t* slots) except +
    void find_handles(const Buffer&, const int64_t* slots, size_t count, int64_t* handles)
    int64_t slot_mask(const Buffer&)
    int64_t largest_handle(const Buffer&)
    void find_largest_handle(Buffer&)
    size_t ring_position(const Buffer&)
    vector[string_view] find_snapshots(const Buffer&, const int64_t*, size_t count) except +
    void copy_priorities(const Buffer&, size_t channel, const int64_t*, size_t, double*) except +
    PriorityStats priority_stats(const Buffer&, size_t channel, bool pinned_only)
    int64_t batches_drawn(Buffer&, size_t channel)
    void raise_max_priority(Buffer&, size_t channel, double priority) except +
    vector[int64_t] eviction_candidates(Buffer&, int64_t count) except +
    vector[EpisodeSummary] summarize_episodes(const Buffer&) except +
    void sum_reward_vectors(const Buffer&, const vector[EpisodeSummary]&, double* totals)

cdef extern from "replay/state_io.hpp" namespace "ecore::replay" nogil:
    const size_t kMaxCutWords "ecore::replay::CutMemory::kMaxSavedWords"

    cdef cppclass RawState:
        size_t stride, header, packed_bytes, num_streams
        Stream* streams
        uint64_t* random

    cdef cppclass Column:
        size_t offset
        FrameStore* frames
        BlobStore* blobs

    cdef cppclass Snapshots:
        size_t size()
        size_t bytes_of(size_t slot)
        void append_to(string& joined, size_t slot) except +
        void set(size_t slot, const string& bytes) except +

    cdef struct SavedCounters:
        uint32_t cursor, first_generation
        int64_t next_serial, inserts, samples, cuts, joins

    RawState raw_state(Buffer&)
    uint8_t* rows_of(Buffer&)
    Column column_of(const Buffer&, size_t index)
    Snapshots* snapshots_of(Buffer&)
    const double* saved_array(const Buffer&, size_t channel, size_t index)
    void copy_waiting(Buffer&, uint8_t* out)
    ChangedRows* changed_steps(Buffer&)
    ChangedRows* changed_priorities(Buffer&, size_t channel)
    size_t num_kept_next_obs(const Buffer&)
    bool keeps_next_obs(const Buffer&, size_t slot)
    void copy_next_obs(const Buffer&, size_t index, const int64_t* slots, size_t, uint8_t* out)
    void label_episodes(const Buffer&, size_t begin, size_t end, uint32_t* labels)
    SavedCounters save_counters(Buffer&)
    double max_seen(Buffer&, size_t channel)
    void load_counters(Buffer&, const SavedCounters&)
    size_t save_cut_memory(const Buffer&, uint64_t* words)
    void load_cut_memory(Buffer&, const uint64_t* words, size_t count) except +
    void load_channel(Buffer&, size_t channel, double max_seen, int64_t batches) except +
    void load_waiting(Buffer&, uint8_t* rows, size_t count) except +
    void resize_rows(Buffer&, size_t size) except +
    void load_steps(Buffer&) except +
    void load_next_obs(Buffer&, size_t index, const int64_t* slots, size_t, const uint8_t*) except +
    void complete_final_hashes(Buffer&) except +
    void load_episodes(Buffer&, const uint32_t* labels) except +
    void load_sampler(Buffer&, size_t channel, size_t first, size_t count, const double**) except +
