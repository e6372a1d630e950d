// A stand-in for libcupti that keeps the rules of NVIDIA's headers, and aborts where a client
// would hang or crash the real one.
//
// - Each thread fills a buffer of its own, and buffers come back late and out of order.
// - A buffer with an unfinished task is held back. A forced flush gives that task without its end.
// - A flush that has to leave a buffer behind records its own overhead, for the next one to give.
// - There is one subscriber, and one pair of buffer callbacks.
#include <cupti.h>
#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <list>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "driver.h"

namespace {

int64_t now_ns() {
    const auto since_epoch = std::chrono::system_clock::now().time_since_epoch();
    return std::chrono::duration_cast<std::chrono::nanoseconds>(since_epoch).count();
}

void require(bool holds, const char* rule) {
    if (!holds) std::fprintf(stderr, "CUPTI's rule is broken: %s\n", rule), std::abort();
}

struct Buffer {
    uint8_t* bytes = nullptr;
    size_t size = 0, used = 0;
    pthread_t thread;
    bool is_full = false;
    int64_t last_end_ns = 0;
    struct Pending {
        uint8_t* times;
        int64_t start_ns, end_ns;
    };
    std::vector<Pending> pending;
};

struct Named {
    CUpti_CallbackId id;
    const char *callback, *function;
};

// By `Api`: the runtime's call, and the driver's.
const Named kCalls[][2] = {
    {{CUPTI_RUNTIME_TRACE_CBID_cudaLaunchKernel_v7000, "cudaLaunchKernel_v7000", "cudaLaunchKernel"},
     {CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel, "cuLaunchKernel", "cuLaunchKernel"}},
    {{CUPTI_RUNTIME_TRACE_CBID_cudaGraphLaunch_v10000, "cudaGraphLaunch_v10000", "cudaGraphLaunch"},
     {CUPTI_DRIVER_TRACE_CBID_cuGraphLaunch, "cuGraphLaunch", "cuGraphLaunch"}},
    {{CUPTI_RUNTIME_TRACE_CBID_cudaMemcpyAsync_v3020, "cudaMemcpyAsync_v3020", "cudaMemcpyAsync"},
     {CUPTI_DRIVER_TRACE_CBID_cuMemcpyHtoDAsync_v2, "cuMemcpyHtoDAsync_v2", "cuMemcpyHtoDAsync_v2"}},
    {{CUPTI_RUNTIME_TRACE_CBID_cudaDeviceSynchronize_v3020, "cudaDeviceSynchronize_v3020", "cudaDeviceSynchronize"},
     {CUPTI_DRIVER_TRACE_CBID_cuCtxSynchronize, "cuCtxSynchronize", "cuCtxSynchronize"}},
    {{CUPTI_RUNTIME_TRACE_CBID_cudaFree_v3020, "cudaFree_v3020", "cudaFree"},
     {CUPTI_DRIVER_TRACE_CBID_cuMemFree_v2, "cuMemFree_v2", "cuMemFree_v2"}},
};
constexpr CUpti_CallbackDomain kDomains[] = {CUPTI_CB_DOMAIN_RUNTIME_API, CUPTI_CB_DOMAIN_DRIVER_API};

struct State {
    std::mutex mutex;
    std::recursive_mutex delivery;  // a flush returns only when other threads' buffers are back too
    std::list<Buffer> buffers;
    std::atomic<CUpti_CallbackFunc> subscriber{nullptr};
    std::atomic<bool> callbacks[CUPTI_CB_DOMAIN_SIZE][2048]{}, kinds[64]{};
    CUpti_BuffersCallbackRequestFunc request = nullptr;
    CUpti_BuffersCallbackCompleteFunc complete = nullptr;
    CUpti_TimestampCallbackFunc clock = nullptr;
    std::atomic<uint32_t> correlation{0};
    std::atomic<uint64_t> nodes{0};
    std::atomic<int64_t> client_ns{0};  // spent in the client's callbacks
    size_t to_drop = 0, dropped = 0;
    pid_t pid = 0;  // that has started it
    bool has_kineto = false, is_kineto_blind = false, kineto_lets_go = false;
    std::atomic<bool> withholds{false};
}& state = *new State;

thread_local int callbacks_open = 0;
thread_local uint32_t correlation = 0;

template <class Work>
void call_client(Work work) {
    const int64_t began_ns = now_ns();
    callbacks_open++, work(), callbacks_open--;
    state.client_ns += now_ns() - began_ns;
}

void tell(CUpti_CallbackDomain domain, CUpti_CallbackId id, const void* data) {
    const CUpti_CallbackFunc subscriber = state.subscriber;
    if (subscriber && state.callbacks[domain][id]) call_client([&] { subscriber(nullptr, domain, id, data); });
}

void tell_of_call(Api api, int level, CUpti_ApiCallbackSite site, int result) {
    const Named& named = kCalls[static_cast<int>(api)][level];
    CUpti_CallbackData data{};
    data.callbackSite = site, data.functionName = named.function, data.correlationId = correlation;
    data.functionReturnValue = site == CUPTI_API_EXIT ? &result : nullptr;
    tell(kDomains[level], named.id, &data);
}

void deliver(bool is_forced, bool must_be_full) {
    const std::lock_guard in_turn(state.delivery);
    std::list<Buffer> ready;
    const int64_t time_ns = now_ns();
    std::unique_lock lock(state.mutex);
    for (auto each = state.buffers.begin(); each != state.buffers.end();) {
        const auto buffer = each++;
        if ((is_forced && !state.withholds) || (buffer->last_end_ns <= time_ns && (buffer->is_full || !must_be_full)))
            ready.splice(ready.begin(), state.buffers, buffer);  // the newest first
    }
    lock.unlock();
    // Times are on the client's clock. One that is within a minute of ours is taken to be ours.
    int64_t shift_ns = state.clock ? static_cast<int64_t>(state.clock()) - now_ns() : 0;
    if (std::abs(shift_ns) < 60'000'000'000) shift_ns = 0;
    for (Buffer& buffer : ready) {
        for (const auto& [place, start_ns, end_ns] : buffer.pending) {
            const bool has_ended = end_ns <= time_ns;
            const int64_t times[] = {has_ended ? start_ns + shift_ns : 0, has_ended ? end_ns + shift_ns : 0};
            memcpy(place, times, sizeof times);
        }
        call_client([&] { state.complete(nullptr, 0, buffer.bytes, buffer.size, buffer.used); });
    }
}

template <class Record>
void add(Record record, int64_t start_ns, int64_t end_ns) {
    if (!state.kinds[record.kind]) return;
    const std::lock_guard lock(state.mutex);
    if (state.to_drop && record.kind != CUPTI_ACTIVITY_KIND_OVERHEAD) return state.to_drop--, void(state.dropped++);
    auto own = std::find_if(state.buffers.rbegin(), state.buffers.rend(),
                            [](const Buffer& each) { return pthread_equal(each.thread, pthread_self()); });
    Buffer* buffer = own == state.buffers.rend() || own->is_full ? nullptr : &*own;
    if (buffer && buffer->used + sizeof record > buffer->size) buffer->is_full = true, buffer = nullptr;
    if (!buffer) {
        size_t most_records = 0;
        buffer = &state.buffers.emplace_back();
        buffer->thread = pthread_self();
        call_client([&] { state.request(&buffer->bytes, &buffer->size, &most_records); });
        require(buffer->bytes && reinterpret_cast<uintptr_t>(buffer->bytes) % 8 == 0, "a buffer is given, and aligned");
    }
    uint8_t* const place = buffer->bytes + buffer->used;
    memcpy(place, &record, sizeof record);
    buffer->used += sizeof record, buffer->last_end_ns = std::max(buffer->last_end_ns, end_ns);
    buffer->pending.push_back({place + offsetof(Record, start), start_ns, end_ns});
}

size_t size_of(CUpti_ActivityKind kind) {
    if (kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) return sizeof(CUpti_ActivityKernel10);
    return kind == CUPTI_ACTIVITY_KIND_MEMCPY ? sizeof(CUpti_ActivityMemcpy6) : sizeof(CUpti_ActivityOverhead3);
}

void enter(Api api) {
    correlation = state.correlation += 3;  // calls that nobody watches take ids too
    for (const int level : {0, 1}) tell_of_call(api, level, CUPTI_API_ENTER, 0);
}

void leave(Api api, int result) {
    for (const int level : {1, 0}) tell_of_call(api, level, CUPTI_API_EXIT, result);
}

void task(const char* name, int device, int stream, int64_t start_ns, int64_t end_ns, uint64_t node) {
    const auto placed = [&](auto record, CUpti_ActivityKind kind) {
        record.kind = kind, record.deviceId = device, record.streamId = stream;
        record.correlationId = correlation, record.graphNodeId = node;
        add(record, start_ns, end_ns);
    };
    CUpti_ActivityKernel10 kernel{};
    kernel.name = name, kernel.gridX = 2, kernel.gridY = 3, kernel.gridZ = 1;
    kernel.blockX = 128, kernel.blockY = kernel.blockZ = 1, kernel.registersPerThread = 40;
    if (name) return placed(kernel, CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL);
    CUpti_ActivityMemcpy6 copy{};
    copy.copyKind = CUPTI_ACTIVITY_MEMCPY_KIND_HTOD;
    copy.srcKind = CUPTI_ACTIVITY_MEMORY_KIND_PAGEABLE, copy.dstKind = CUPTI_ACTIVITY_MEMORY_KIND_DEVICE;
    placed(copy, CUPTI_ACTIVITY_KIND_MEMCPY);
}

void add_overhead(CUpti_ActivityOverheadKind what, int64_t start_ns, int64_t end_ns) {
    CUpti_ActivityOverhead3 overhead{};
    overhead.kind = CUPTI_ACTIVITY_KIND_OVERHEAD, overhead.overheadKind = what;
    add(overhead, start_ns, end_ns);
}

void full_queue(int64_t start_ns, int64_t end_ns) {
    add_overhead(CUPTI_ACTIVITY_OVERHEAD_COMMAND_BUFFER_FULL, start_ns, end_ns);
}

bool holds_buffers() {
    const std::lock_guard lock(state.mutex);
    return !state.buffers.empty();
}

uint64_t new_node(uint64_t original) {
    const uint64_t node = ++state.nodes;
    CUpti_GraphData graph{};
    graph.node = reinterpret_cast<CUgraphNode>(node), graph.originalNode = reinterpret_cast<CUgraphNode>(original);
    CUpti_ResourceData resource{};
    resource.resourceDescriptor = &graph;
    // As in NVIDIA's sample for graphs, instantiating also tells of each node as a new one.
    tell(CUPTI_CB_DOMAIN_RESOURCE, CUPTI_CBID_RESOURCE_GRAPHNODE_CREATED, &resource);
    if (original) tell(CUPTI_CB_DOMAIN_RESOURCE, CUPTI_CBID_RESOURCE_GRAPHNODE_CLONED, &resource);
    return node;
}

bool start_kineto() {
    if (!state.has_kineto) state.is_kineto_blind = state.subscriber;
    state.has_kineto = true;
    if (state.is_kineto_blind) return false;
    const std::lock_guard lock(state.mutex);
    require(state.buffers.empty(), "a client has its buffers back before another starts");
    if (!state.kineto_lets_go) state.subscriber = [](void*, CUpti_CallbackDomain, CUpti_CallbackId, const void*) {};
    state.request = [](uint8_t**, size_t*, size_t*) { require(false, "a client sets its callbacks again"); };
    state.clock = [] { return uint64_t{1}; };
    return true;
}

}  // namespace

extern "C" {

Driver stand_in_driver{enter, leave, task, full_queue, new_node, start_kineto};

// The next records find no room.
void stand_in_drop(int count) { state.to_drop = count; }

// Kineto then keeps no subscription, as with TEARDOWN_CUPTI.
void stand_in_let_kineto_go() { state.kineto_lets_go = true; }

// Even a forced flush then keeps a buffer whose kernel still runs.
void stand_in_withhold() { state.withholds = true; }

bool stand_in_is_tracing() { return state.kinds[CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL]; }

int64_t stand_in_client_ns() { return state.client_ns; }

// Launches that many kernels of the one name, which have ended already. Each takes 2 us, which is
// less than a real launch does.
void stand_in_burst(int count, const char* name) {
    for (int each = 0; each < count; each++) {
        const int64_t time_ns = now_ns();
        enter(Api::kLaunch), task(name, 0, 7, time_ns - 20, time_ns, 0), leave(Api::kLaunch, 0);
        while (now_ns() < time_ns + 2000) continue;
    }
}

CUptiResult cuptiSubscribe(CUpti_SubscriberHandle* handle, CUpti_CallbackFunc callback, void*) {
    CUpti_CallbackFunc nobody = nullptr;
    require(!state.pid || state.pid == getpid(), "a forked child does not use CUPTI");
    if (!state.subscriber.compare_exchange_strong(nobody, callback)) return CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED;
    *handle = reinterpret_cast<CUpti_SubscriberHandle>(&state);
    if (std::exchange(state.pid, getpid())) return CUPTI_SUCCESS;
    std::thread([] {
        for (;; usleep(5'000)) deliver(false, true);
    }).detach();
    return CUPTI_SUCCESS;
}

CUptiResult cuptiUnsubscribe(CUpti_SubscriberHandle) {
    state.subscriber = nullptr;
    for (auto& domain : state.callbacks) std::fill(std::begin(domain), std::end(domain), false);
    return CUPTI_SUCCESS;
}

CUptiResult cuptiEnableCallback(uint32_t is_on, CUpti_SubscriberHandle, CUpti_CallbackDomain domain, CUpti_CallbackId id) {
    state.callbacks[domain][id] = is_on;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiGetCallbackName(CUpti_CallbackDomain domain, uint32_t id, const char** name) {
    for (const auto& call : kCalls) {
        const Named& named = call[domain == CUPTI_CB_DOMAIN_DRIVER_API];
        if (named.id == id) return *name = named.callback, CUPTI_SUCCESS;
    }
    return CUPTI_ERROR_INVALID_PARAMETER;
}

CUptiResult cuptiGetGraphNodeId(CUgraphNode node, uint64_t* id) {
    *id = reinterpret_cast<uint64_t>(node);
    return node ? CUPTI_SUCCESS : CUPTI_ERROR_INVALID_PARAMETER;
}

CUptiResult cuptiActivityRegisterCallbacks(CUpti_BuffersCallbackRequestFunc request, CUpti_BuffersCallbackCompleteFunc complete) {
    const std::lock_guard lock(state.mutex);
    state.request = request, state.complete = complete;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityRegisterTimestampCallback(CUpti_TimestampCallbackFunc clock) {
    require(!stand_in_is_tracing(), "the clock is set before any kind is enabled");
    state.clock = clock;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityEnable(CUpti_ActivityKind kind) {
    require(state.request, "buffers' callbacks come before any kind");
    return state.kinds[kind] = true, CUPTI_SUCCESS;
}

CUptiResult cuptiActivityDisable(CUpti_ActivityKind kind) { return state.kinds[kind] = false, CUPTI_SUCCESS; }

CUptiResult cuptiActivityFlushAll(uint32_t flag) {
    require(!callbacks_open, "no callback flushes");
    require(state.pid == getpid(), "a forked child does not flush");
    const int64_t began_ns = now_ns();
    deliver(flag & CUPTI_ACTIVITY_FLAG_FLUSH_FORCED, false);
    if (holds_buffers()) add_overhead(CUPTI_ACTIVITY_OVERHEAD_CUPTI_BUFFER_FLUSH, began_ns, now_ns());
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityGetNextRecord(uint8_t* buffer, size_t valid, CUpti_Activity** record) {
    uint8_t* const next = *record ? reinterpret_cast<uint8_t*>(*record) + size_of((*record)->kind) : buffer;
    if (next >= buffer + valid) return CUPTI_ERROR_MAX_LIMIT_REACHED;
    return *record = reinterpret_cast<CUpti_Activity*>(next), CUPTI_SUCCESS;
}

CUptiResult cuptiActivityGetNumDroppedRecords(CUcontext, uint32_t, size_t* dropped) {
    const std::lock_guard lock(state.mutex);
    return *dropped = std::exchange(state.dropped, 0), CUPTI_SUCCESS;
}

CUptiResult cuptiGetResultString(CUptiResult result, const char** text) {
    const bool is_taken = result == CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED;
    return *text = is_taken ? "CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED" : "CUPTI_ERROR_UNKNOWN", CUPTI_SUCCESS;
}
}
