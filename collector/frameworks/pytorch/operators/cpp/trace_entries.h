// Turns what a device's caching allocator reports into the events of allocation_ring.h.
#pragma once

#include "allocation_ring.h"

namespace collector {

// For COLLECTOR_RESERVED, the size is a change.
using DeviceListener = void (*)(int event, int device, int64_t address, int64_t size_bytes);

// A template, as torch has moved `TraceEntry` from one namespace to another.
template <typename TraceEntry>
void pass_on(const TraceEntry& entry, DeviceListener listener) {
    const auto address = static_cast<int64_t>(entry.addr_), size = static_cast<int64_t>(entry.size_);
    switch (entry.action_) {
        case TraceEntry::ALLOC:
            return listener(COLLECTOR_ALLOCATED, entry.device_, address, size);
        case TraceEntry::FREE_REQUESTED:  // from then on torch does not count it as allocated
            return listener(COLLECTOR_FREED, entry.device_, address, size);
        case TraceEntry::SEGMENT_ALLOC:
        case TraceEntry::SEGMENT_MAP:
            return listener(COLLECTOR_RESERVED, entry.device_, address, size);
        case TraceEntry::SEGMENT_FREE:
        case TraceEntry::SEGMENT_UNMAP:
            return listener(COLLECTOR_RESERVED, entry.device_, address, -size);
        case TraceEntry::OOM:
            return listener(COLLECTOR_FAILED, entry.device_, address, size);
        default:
            return;
    }
}

}  // namespace collector
