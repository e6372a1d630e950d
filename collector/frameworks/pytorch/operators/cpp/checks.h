// Hands operators' tensors to Python: each chosen call for a dump, and for the search for a NaN
// only those whose outputs are not finite. ../calls.py is the other half.
#pragma once

#include <ATen/core/function_schema.h>
#include <torch/csrc/api/include/torch/version.h>

#include <cmath>
#include <exception>
#include <utility>

#include "finite.h"
#include "span.h"

namespace collector {

// What Python wants to hear of; and for one call, why it is told.
enum Wants : uint32_t { kDumps = 1, kNotFinite = 2, kCollectives = 4, kViews = 8, kAnyFloats = 16 };
enum Role : int32_t { kInput, kOutput, kScalar, kOriginal };

struct Entry {
    Role role;
    int32_t index, item;  // the argument, and the place in its list or -1
    double scalar;        // for an output, whether it requires a gradient
    const at::Tensor* tensor;
};

// `overload_name` came with torch 2.7. Before that, a copy of both names is all there is.
#if TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 7
inline const char* overload_of(const at::RecordFunction& function) {
    thread_local std::string text;
    const auto name = function.operator_name();
    return (text = name ? name->overload_name : "").c_str();
}
#else
inline const char* overload_of(const at::RecordFunction& function) { return function.overload_name(); }
#endif

// Our own work on a thread, which is neither recorded nor checked.
struct Busy {
    explicit Busy(Thread& thread) : thread(thread) { thread.busy++; }
    ~Busy() { thread.busy--; }
    Thread& thread;
};

class Check final : public at::ObserverContext {
  public:
    std::unique_ptr<at::ObserverContext> span;

    void begin(const at::RecordFunction& function, Thread& thread) {
        const Sink& sink = *thread.sink;
        const uint32_t wants = sink.wants.load(relaxed);
        if (function.scope() == at::RecordScope::BACKWARD_FUNCTION) {
            node_of_ = &thread, thread.nodes++;
            outer_forward_thread_ = std::exchange(thread.forward_thread, function.forwardThreadId());
        }
        if (function.scope() != at::RecordScope::FUNCTION || thread.in_graph) return;
        if (!(wants & (kDumps | kNotFinite)) && std::strncmp(function.name(), "c10d::", 6)) return;
        if (thread.stack.depth() < 2 && !python.thread_state()) return;  // a backend's own worker
        if (wants & (kDumps | kNotFinite) && function.seqNr() >= 0 && !thread.checking) {
            const Busy busy(thread);
            python.note_forward(function.name(), function.seqNr(), at::RecordFunction::currentThreadId());
        }
        const Schema& schema = schema_of(function, thread);
        const OpenSpan* const innermost = thread.stack.innermost(nullptr);
        const bool is_captured = !sink.rule.load(relaxed) || (innermost && innermost->scope & kCaptured);
        // Only the outermost: those inside it work on memory that is not yet initialized.
        uint32_t reasons = wants & ~thread.checking & (kNotFinite | (is_captured ? kDumps : 0u));
        if (schema.is_collective) reasons = wants & kCollectives;
        if (!reasons || !schema.exists || !take_inputs(function, schema, thread)) return;
        thread_ = &thread, reasons_ = reasons, wants_ = wants;
        exceptions_ = std::uncaught_exceptions();
        if (schema.is_collective) tell(function, reasons);  // before it changes them
        thread.checking |= reasons_ = schema.is_collective ? (kDumps | kNotFinite) & ~thread.checking : reasons;
        is_done_ = schema.is_collective;
    }

    void end(const at::RecordFunction& function) {
        // Autograd still adds up a node's gradients after it, so the outermost's thread stays.
        if (node_of_ && --node_of_->nodes) node_of_->forward_thread = outer_forward_thread_;
        if (!thread_) return;
        thread_->checking &= ~reasons_;
        if (is_done_ || std::uncaught_exceptions() > exceptions_) return;
        const Busy busy(*thread_);
        const auto& results = function.outputs();  // for a boxed call, its whole stack
        const size_t count = std::min(results.size(), function.num_outputs());
        for (size_t i = 0; i < count; i++) add(kOutput, i, results[results.size() - count + i]);
        for (size_t i = 0; !count && i < written_.size(); i++) add(kOutput, i, written_[i]);

        bool is_view = written_.empty(), is_bad = false, has_output = false;
        for (const auto& [entry, tensor] : taken_) {
            if (entry.role != kOutput) continue;
            has_output = true;
            if (written_.empty() && views_input(tensor)) continue;
            is_view = false;
            is_bad = is_bad || (reasons_ & kNotFinite && is_worth_a_look(tensor));
        }
        const bool is_dumped = reasons_ & kDumps && (wants_ & kViews || (has_output && !is_view));
        if (is_dumped || is_bad) tell(function, (is_dumped ? kDumps : 0u) | (is_bad ? kNotFinite : 0u));
    }

  private:
    bool is_worth_a_look(const at::Tensor& output) const {
        if (wants_ & kAnyFloats && (output.is_floating_point() || output.is_complex())) return true;
        return (output.scalar_type() == at::kHalf && has_tiny_number()) || !is_finite(output);
    }

    // One that float16 rounds to zero: see ../../numerics/lost_eps.py.
    bool has_tiny_number() const {
        return std::any_of(taken_.begin(), taken_.end(), [](const auto& each) {
            const auto& [entry, tensor] = each;
            double number = entry.role == kScalar ? entry.scalar : 0;
            if (entry.role == kInput && tensor.is_cpu() && !tensor.dim() && tensor.scalar_type() == at::kDouble)
                number = *static_cast<const double*>(tensor.const_data_ptr());
            return number > 0 && number <= 0x1p-25;
        });
    }

    static bool is_subclass(const c10::IValue& value) {
        if (value.isTensor()) return value.toTensor().key_set().has(c10::DispatchKey::Python);
        return value.isList() && std::any_of(value.toListRef().begin(), value.toListRef().end(), is_subclass);
    }

    static const Schema& schema_of(const at::RecordFunction& function, Thread& thread) {
        const std::string_view name = function.name();
        const uint64_t key = hash_text(hash_text(0, name.data()), overload_of(function));
        const auto [place, is_new] = thread.schemas.try_emplace(key);
        Schema& schema = place->second;
        if (const auto found = is_new ? function.operator_schema() : std::nullopt) {
            const Busy busy(thread);
            // A functional collective's output is written later. The `c10d::` inside it is seen.
            schema.exists = name.substr(0, 10) != "profiler::" && name.substr(0, 16) != "_c10d_functional";
            schema.is_collective = name.substr(0, 6) == "c10d::";
            schema.overwritten = python.overwrites(name.data());
            for (size_t i = 0; i < std::min<size_t>(found->arguments().size(), 64); i++) {
                const auto& argument = found->arguments()[i];
                if (argument.alias_info() && argument.alias_info()->isWrite()) schema.written |= 1ULL << i;
                if (argument.is_out()) schema.overwritten |= 1ULL << i;
            }
        }
        return schema;
    }

    // False for a subclass's call, or one under `torch.func`: the plain operators that it makes
    // are checked instead.
    bool take_inputs(const at::RecordFunction& function, const Schema& schema, Thread& thread) {
        const Inputs inputs = function.inputs();
        if (c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerFrontMode)) return false;
        if (std::any_of(inputs.begin(), inputs.end(), is_subclass)) return false;
        for (size_t i = 0; i < inputs.size(); i++) {
            const uint64_t bit = i < 64 ? 1ULL << i : 0;
            if (schema.written & bit && !schema.is_collective) written_.push_back(inputs[i]);
            if (!(schema.overwritten & bit)) add(kInput, i, inputs[i]);
        }
        const Busy busy(thread);
        for (auto& [entry, tensor] : taken_) {
            if (entry.role != kInput || !is_written(tensor)) continue;
            // The original's storage tells Python where its values came from.
            originals_.emplace_back(entry, tensor);
            tensor = tensor.variable_data().clone();
        }
        return true;
    }

    void add(Role role, int32_t index, const c10::IValue& value, int32_t item = -1) {
        if (value.isTensor()) {
            const at::Tensor& tensor = value.toTensor();
            if (is_plain(tensor)) taken_.push_back({{role, index, item, 1.0 * tensor.requires_grad(), nullptr}, tensor});
        } else if (value.isList()) {
            int32_t at = std::max(item, 0) * 1000;
            for (const auto& each : value.toListRef()) {
                if (each.isTensor() || each.isList()) add(role, index, each, at++);
            }
        } else if (role == kInput && (value.isDouble() || value.isInt())) {
            const double scalar = value.isDouble() ? value.toDouble() : value.toInt();
            taken_.push_back({{kScalar, index, item, scalar, nullptr}, {}});
        }
    }

    bool is_written(const at::Tensor& tensor) const {
        const auto shares = [&](const c10::IValue& value) {
            return value.isTensor() && is_plain(value.toTensor()) && value.toTensor().is_alias_of(tensor);
        };
        return std::any_of(written_.begin(), written_.end(), [&](const c10::IValue& value) {
            return value.isList() ? std::any_of(value.toListRef().begin(), value.toListRef().end(), shares)
                                  : shares(value);
        });
    }

    bool views_input(const at::Tensor& output) const {
        return std::any_of(taken_.begin(), taken_.end(), [&](const auto& each) {
            return each.first.role == kInput && each.second.is_alias_of(output);
        });
    }

    void tell(const at::RecordFunction& function, uint32_t reasons) {
        const Busy busy(*thread_);
        std::vector<Entry> entries;
        for (auto& [entry, tensor] : taken_) entries.push_back(entry), entries.back().tensor = &tensor;
        for (auto& [entry, tensor] : originals_)
            entries.push_back({kOriginal, entry.index, entry.item, 0, &tensor});
        python.take_call(function.name(), reasons, entries.data(), entries.size());
    }

    Thread *thread_ = nullptr, *node_of_ = nullptr;
    int64_t outer_forward_thread_ = 0;
    uint32_t reasons_ = 0, wants_ = 0;
    int exceptions_ = 0;
    bool is_done_ = false;
    std::vector<std::pair<Entry, at::Tensor>> taken_, originals_;
    std::vector<c10::IValue> written_;
};

}  // namespace collector
