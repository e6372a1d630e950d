// The part of CUPTI's interface that is used here, so that building needs no CUDA toolkit.
//
// Each record is the prefix that CUDA 12 and 13 have in common. The tests hold every offset and
// number against NVIDIA's own headers.
#pragma once

#include <dlfcn.h>

#include <cstddef>
#include <cstdint>

namespace collector::cupti {

using Result = int;
constexpr Result kSuccess = 0, kUnknownError = 999;

enum Activity : uint32_t { kCopy = 1, kFill = 2, kKernel = 10, kOverhead = 17, kPeerCopy = 22 };
enum Domain : uint32_t { kDriver = 1, kRuntime = 2, kResource = 3 };
enum Resource : uint32_t { kNodeCreated = 13, kNodeCloned = 20 };
enum Flush : uint32_t { kOnlyComplete = 0, kForced = 1 };
constexpr uint32_t kEnter = 0;
constexpr uint32_t kCommandBufferFull = 6 << 16;

// Where and when a task ran. Its end is zero if it had not finished.
struct Times {
    uint64_t start, end;
};

struct Place {
    uint32_t device, context, stream;
};

struct KernelRecord {
    uint32_t kind;
    uint16_t cache, registers;
    uint32_t unread[2];
    Times times;
    uint64_t completed;
    Place place;
    int32_t grid[3], block[3];
    uint32_t memory[4], correlation;
    int64_t grid_id;
    const char* name;
    uint64_t also_unread[4], node;
};

struct CopyRecord {
    uint32_t kind;
    uint8_t direction, source, destination, flags;
    uint64_t bytes;
    Times times;
    Place place;
    uint32_t correlation, runtime_correlation, padding;
    uint64_t reserved, node;
};

struct PeerCopyRecord {
    uint32_t kind;
    uint8_t direction, source, destination, flags;
    uint64_t bytes;
    Times times;
    Place place;
    uint32_t peers[4], correlation;
    uint64_t reserved, node;
};

struct FillRecord {
    uint32_t kind, value;
    uint64_t bytes;
    Times times;
    Place place;
    uint32_t correlation;
    uint16_t flags, memory;
    uint32_t padding;
    uint64_t reserved, node;
};

struct OverheadRecord {
    uint32_t kind, what, object[4];
    Times times;
};

// What a callback is told of a call of the runtime or the driver.
struct Call {
    uint32_t site;
    const char* function;
    const void* parameters;
    const int* result;
    const char* symbol;
    void* context;
    uint32_t context_id;
    uint64_t* data;
    uint32_t correlation;
};

struct GraphEvent {
    void *graph, *original_graph, *node, *original_node;
};

struct ResourceEvent {
    void *context, *stream;
    const GraphEvent* graph;
};

using Callback = void (*)(void* own, uint32_t domain, uint32_t id, const void* event);
using BufferRequest = void (*)(uint8_t** buffer, size_t* size, size_t* most_records);
using BufferReturn = void (*)(void* context, uint32_t stream, uint8_t* buffer, size_t size, size_t valid);

// CUPTI's functions, from a library that the caller has loaded.
struct Functions {
    // Returns the name of one that is missing, or null.
    const char* find_in(void* library) {
        const char* missing = nullptr;
        const auto find = [&](auto& function, const char* name) {
            if (!(reinterpret_cast<void*&>(function) = dlsym(library, name))) missing = name;
        };
        find(subscribe, "cuptiSubscribe");
        find(unsubscribe, "cuptiUnsubscribe");
        find(enable_callback, "cuptiEnableCallback");
        find(callback_name, "cuptiGetCallbackName");
        find(node_id, "cuptiGetGraphNodeId");
        find(set_buffer_callbacks, "cuptiActivityRegisterCallbacks");
        find(set_clock, "cuptiActivityRegisterTimestampCallback");
        find(enable, "cuptiActivityEnable");
        find(disable, "cuptiActivityDisable");
        find(flush, "cuptiActivityFlushAll");
        find(next_record, "cuptiActivityGetNextRecord");
        find(take_dropped, "cuptiActivityGetNumDroppedRecords");
        find(result_text, "cuptiGetResultString");
        return missing;
    }

    Result (*subscribe)(void** subscriber, Callback, void* own);
    Result (*unsubscribe)(void* subscriber);
    Result (*enable_callback)(uint32_t is_on, void* subscriber, uint32_t domain, uint32_t id);
    Result (*callback_name)(uint32_t domain, uint32_t id, const char** name);
    Result (*node_id)(void* node, uint64_t* id);
    Result (*set_buffer_callbacks)(BufferRequest, BufferReturn);
    Result (*set_clock)(uint64_t (*now)());
    Result (*enable)(uint32_t activity);
    Result (*disable)(uint32_t activity);
    Result (*flush)(uint32_t flags);
    Result (*next_record)(uint8_t* buffer, size_t valid, uint32_t** record);
    Result (*take_dropped)(void* context, uint32_t stream, size_t* count);
    Result (*result_text)(Result, const char** text);
};

}  // namespace collector::cupti
