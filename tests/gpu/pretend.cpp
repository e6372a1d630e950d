// A pretend accelerator's queues, and its plug-in for Kineto.
//
// Each device has one queue that runs its kernels in order, behind the host. Nothing is computed: a
// kernel is only a stretch of time. Like CUPTI, the plug-in has no record of a kernel that was
// launched before it started, or that ends after it stopped. The stand-in for CUPTI is told too.
#include <c10/core/CachingDeviceAllocator.h>
#include <libkineto.h>
#include <output_base.h>
#include <torch/csrc/profiler/standalone/privateuse1_profiler.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "cupti/driver.h"
#include "trace_entries.h"

namespace {

using libkineto::ActivityType;

constexpr int kDevices = 2;
constexpr int kStream = 7;

// Kineto's times count from the epoch.
int64_t now_ns() {
    const auto since_epoch = std::chrono::system_clock::now().time_since_epoch();
    return std::chrono::duration_cast<std::chrono::nanoseconds>(since_epoch).count();
}

void sleep_until(int64_t time_ns) {
    std::this_thread::sleep_for(std::chrono::nanoseconds(time_ns - now_ns()));
}

struct Launch {
    int device;
    int64_t id;
    int thread;
    Api api;
    uint64_t operator_id;  // Kineto's, of the operator that made the call
    int64_t called_ns, returned_ns;
    int64_t start_ns, end_ns;  // of the kernel
    bool met_a_full_queue;
    bool is_lost;
};

struct Machine {
    std::mutex mutex;
    std::deque<int64_t> ends[kDevices];  // when each queued kernel will have finished
    size_t depth = 1024;
    int64_t launches = 0, to_lose = 0;
    int64_t tracing_cost_ns = 0;  // for each launch
    const Driver* cupti = nullptr;
    bool is_tracing = false;
    std::vector<Launch> traced;
} machine;

thread_local std::vector<uint64_t> open_operators;

class Session : public libkineto::IActivityProfilerSession {
  public:
    void start() override {
        const std::lock_guard lock(machine.mutex);
        machine.traced.clear();
        machine.is_tracing = !machine.cupti || machine.cupti->start_kineto();
    }

    void stop() override {
        const std::lock_guard lock(machine.mutex);
        machine.is_tracing = false;
        stopped_ns_ = now_ns();
    }

    void processTrace(libkineto::ActivityLogger& logger, libkineto::getLinkedActivityCallback find,
                      int64_t, int64_t) override {
        const std::lock_guard lock(machine.mutex);
        for (const Launch& launch : machine.traced) {
            const auto* linked = launch.operator_id ? find(launch.operator_id) : nullptr;
            const char* call = launch.api == Api::kLaunch ? "cudaLaunchKernel" : "cudaGraphLaunch";
            if (launch.api == Api::kFree) call = "cudaFree";
            add(logger, ActivityType::CUDA_RUNTIME, call, getpid(), launch.thread, launch.id,
                linked, launch.called_ns, launch.returned_ns);
            if (!launch.is_lost && launch.end_ns <= stopped_ns_) {
                add(logger, ActivityType::CONCURRENT_KERNEL, "spin_kernel", launch.device, kStream,
                    launch.id, linked, launch.start_ns, launch.end_ns);
            }
            // CUPTI's overhead events have no device, no id and no link.
            if (launch.met_a_full_queue) {
                add(logger, ActivityType::OVERHEAD, "Command Buffer Full", -1, launch.thread, 0, nullptr,
                    launch.called_ns + 1, launch.returned_ns - 1);
            }
        }
    }

    void pushCorrelationId(uint64_t id) override { open_operators.push_back(id); }

    void popCorrelationId() override {
        if (!open_operators.empty()) open_operators.pop_back();
    }

    std::unique_ptr<libkineto::CpuTraceBuffer> getTraceBuffer() override { return std::move(buffer_); }

    // Kineto asks for these, and needs no answer.
    void processTrace(libkineto::ActivityLogger&) override {}
    std::vector<std::string> errors() override { return {}; }
    std::unique_ptr<libkineto::DeviceInfo> getDeviceInfo() override { return nullptr; }
    std::vector<libkineto::ResourceInfo> getResourceInfos() override { return {}; }

  private:
    void add(libkineto::ActivityLogger& logger, ActivityType type, const char* name, int device,
             int resource, int64_t id, const libkineto::ITraceActivity* linked, int64_t start_ns,
             int64_t end_ns) {
        buffer_->emplace_activity(buffer_->span, type, name);
        auto& activity = *buffer_->activities.back();
        activity.device = device;
        activity.resource = resource;
        activity.id = id;
        activity.linked = linked;
        activity.startTime = start_ns;
        activity.endTime = end_ns;
        if (type == ActivityType::CONCURRENT_KERNEL) {
            activity.addMetadata("registers per thread", 40);
            activity.addMetadata("grid", "[2, 3, 1]");
            activity.addMetadata("block", "[128, 1, 1]");
        }
        logger.handleGenericActivity(activity);
    }

    int64_t stopped_ns_ = 0;
    std::unique_ptr<libkineto::CpuTraceBuffer> buffer_ = std::make_unique<libkineto::CpuTraceBuffer>();
};

class Plugin : public libkineto::IActivityProfiler {
  public:
    using Types = std::set<ActivityType>;
    using Started = std::unique_ptr<libkineto::IActivityProfilerSession>;

    const std::string& name() const override { return name_; }

    const Types& availableActivities() const override { return types_; }

    Started configure(const Types&, const libkineto::Config&) override {
        return std::make_unique<Session>();
    }

    Started configure(int64_t, int64_t, const Types&, const libkineto::Config&) override {
        return std::make_unique<Session>();
    }

  private:
    const std::string name_ = "pretend";
    const Types types_{ActivityType::CONCURRENT_KERNEL};
};

REGISTER_PRIVATEUSE1_PROFILER(Plugin);

// A call of the runtime, as CUPTI sees it.
struct Call {
    explicit Call(Api api) : api(api) {
        if (machine.cupti) machine.cupti->enter(api);
    }

    ~Call() {
        if (machine.cupti) machine.cupti->leave(api, 0);
    }

    const Api api;
};

// Returns at once, unless the queue is full.
void enqueue(const Call& call, int device, int64_t length_ns, uint64_t node) {
    std::unique_lock lock(machine.mutex);
    const int64_t called_ns = now_ns();
    auto& ends = machine.ends[device];
    while (!ends.empty() && ends.front() <= called_ns) ends.pop_front();
    const bool is_full = ends.size() >= machine.depth;
    const int64_t room_ns = is_full ? ends.front() : 0;
    const int64_t traced_ns = machine.is_tracing ? called_ns + machine.tracing_cost_ns : 0;
    lock.unlock();
    if (is_full) sleep_until(room_ns);
    while (now_ns() < traced_ns) continue;
    lock.lock();
    const int64_t returned_ns = now_ns();
    const int64_t start_ns = ends.empty() ? returned_ns : std::max(returned_ns, ends.back());
    ends.push_back(start_ns + length_ns);
    if (machine.cupti) {
        const char* name = call.api == Api::kCopy ? nullptr : "spin_kernel";
        if (is_full) machine.cupti->full_queue(called_ns, returned_ns);
        machine.cupti->task(name, device, kStream, start_ns, ends.back(), node);
    }
    if (!machine.is_tracing) return;
    const uint64_t operator_id = open_operators.empty() ? 0 : open_operators.back();
    const bool is_lost = machine.to_lose > 0;
    machine.to_lose -= is_lost;
    const int thread = static_cast<int>(syscall(SYS_gettid));
    machine.traced.push_back({device, ++machine.launches, thread, call.api, operator_id, called_ns, returned_ns,
                              start_ns, ends.back(), is_full, is_lost});
}

}  // namespace

extern "C" {

void pretend_use_cupti(const Driver* cupti) { machine.cupti = cupti; }

void pretend_launch(int device, int64_t length_ns) { enqueue(Call(Api::kLaunch), device, length_ns, 0); }

void pretend_copy(int device, int64_t length_ns) { enqueue(Call(Api::kCopy), device, length_ns, 0); }

// A launch while a graph is captured. It gives a node, as does instantiating the graph for each.
int64_t pretend_capture() {
    const Call call(Api::kLaunch);
    return machine.cupti ? machine.cupti->new_node(0) : 0;
}

int64_t pretend_instantiate(int64_t node) { return machine.cupti ? machine.cupti->new_node(node) : 0; }

// Each launch is a device, a length and a node.
void pretend_replay(const int64_t (*launches)[3], int count) {
    const Call call(Api::kGraphLaunch);
    for (int at = 0; at < count; at++) enqueue(call, launches[at][0], launches[at][1], launches[at][2]);
}

void pretend_wait(int device) {
    const Call call(Api::kSynchronize);
    std::unique_lock lock(machine.mutex);
    const int64_t end_ns = machine.ends[device].empty() ? 0 : machine.ends[device].back();
    lock.unlock();
    sleep_until(end_ns);
}

// As cudaFree does, it waits for the device, and then takes some time of its own.
void pretend_free(int device, int64_t length_ns) {
    const Call call(Api::kFree);
    std::unique_lock lock(machine.mutex);
    const int64_t called_ns = now_ns(), end_ns = machine.ends[device].empty() ? 0 : machine.ends[device].back();
    lock.unlock();
    sleep_until(std::max(called_ns, end_ns) + length_ns);
    lock.lock();
    const int thread = static_cast<int>(syscall(SYS_gettid));
    if (machine.is_tracing)
        machine.traced.push_back({device, ++machine.launches, thread, call.api, 0, called_ns, now_ns(), 0, 0, false, true});
}

// Reports as CUDA's caching allocator does, with torch's own type and its own name for the action.
void pretend_report(collector::DeviceListener listener, const char* action, size_t address, size_t size) {
    using namespace c10::CachingDeviceAllocator;
    collector::pass_on(TraceEntry(parseTraceEntryAction(action), 0, address, size, nullptr, {0, 0}, 0), listener);
}

int pretend_is_tracing() { return machine.is_tracing; }

void pretend_set_depth(size_t depth) { machine.depth = depth; }

// As a real tracer does, it then slows each launch.
void pretend_set_tracing_cost(int length_ns) { machine.tracing_cost_ns = length_ns; }

// The next kernels that are traced will run, and have no record.
void pretend_lose(int64_t count) { machine.to_lose = count; }
}
