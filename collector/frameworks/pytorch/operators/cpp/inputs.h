// An operator's input shapes and dtypes: as a hash for every call, and as text for a new label.
#pragma once

#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/SparseTensorImpl.h>
#include <ATen/core/ivalue.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>

namespace collector {

using Inputs = c10::ArrayRef<const c10::IValue>;

constexpr size_t kMaxListed = 30;  // tensors of a list; a `_foreach_` call has thousands

inline uint64_t mix(uint64_t hash, uint64_t value) {
    const __uint128_t product = static_cast<__uint128_t>(hash ^ value) * 0x9e3779b97f4a7c15;
    return static_cast<uint64_t>(product) ^ static_cast<uint64_t>(product >> 64);
}

inline uint64_t hash_text(uint64_t hash, const char* text) {
    const size_t size = std::strlen(text);
    uint64_t word = 0;
    if (size < sizeof word) {
        for (size_t at = 0; at < size; at++) word = word << 8 | static_cast<unsigned char>(text[at]);
        return mix(mix(hash, size), word);
    }
    hash = mix(hash, size);
    for (size_t at = 0; at < size; at += sizeof word) {
        std::memcpy(&word, text + std::min(at, size - sizeof word), sizeof word);  // the last one overlaps
        hash = mix(hash, word);
    }
    return hash;
}

// Empty where asking would throw or call into Python: nested, symbolic and subclass tensors.
inline c10::IntArrayRef shape_of(const c10::TensorImpl* tensor) {
    if (tensor->has_symbolic_sizes_strides() || tensor->is_nested()) return {};
    return tensor->sizes_default();
}

inline c10::ArrayRef<c10::IValue> listed(const c10::IValue& input) {
    if (!input.isList()) return {};
    const auto list = input.toListRef();
    if (list.empty() || !list[0].isTensor()) return {};  // `isTensorList` costs a dynamic cast
    return list.slice(0, std::min(list.size(), kMaxListed));
}

constexpr c10::DispatchKeySet kSparse({c10::DispatchKey::Sparse, c10::DispatchKey::SparseCsr});
constexpr c10::DispatchKeySet kMeta(c10::BackendComponent::MetaBit);
constexpr c10::DispatchKeySet kUnusual = kSparse | kMeta | c10::DispatchKeySet(c10::DispatchKey::NestedTensor);

// A meta or a fake tensor has a shape and no data, so no work is done on it.
inline bool is_meta(const c10::TensorImpl* tensor) { return tensor->key_set().raw_repr() & kMeta.raw_repr(); }

inline bool is_channels_last(const c10::TensorImpl* tensor) {
    const auto shape = shape_of(tensor);
    if (shape.size() < 4 || tensor->key_set().has_any(kSparse) || tensor->is_mkldnn()) return false;
    return tensor->strides_default()[1] == 1;
}

// How many elements a sparse tensor stores, which the host knows for any device. Else -1.
[[gnu::noinline, gnu::cold]] inline int64_t nonzeros_of(const c10::TensorImpl* tensor) {
    at::Tensor values;
    if (const auto* coo = dynamic_cast<const at::SparseTensorImpl*>(tensor)) values = coo->values();
    if (const auto* csr = dynamic_cast<const at::SparseCsrTensorImpl*>(tensor)) values = csr->values();
    return values.defined() && !values.unsafeGetTensorImpl()->has_symbolic_sizes_strides() ? values.numel() : -1;
}

inline uint64_t hash_tensor(uint64_t hash, const c10::TensorImpl* tensor) {
    const caffe2::TypeMeta dtype = tensor->dtype();
    uint16_t index;
    std::memcpy(&index, &dtype, sizeof index);  // its name would cost a call and a cache miss
    hash = mix(hash, (uint64_t{index} + 1) << 48);
    // One test of the keys serves all unusual kinds, so that a dense tensor pays nothing for them.
    if (C10_UNLIKELY(tensor->key_set().raw_repr() & kUnusual.raw_repr())) {
        if (tensor->is_nested()) return hash;
        hash = mix(hash + is_meta(tensor), ~nonzeros_of(tensor));
    }
    if (tensor->has_symbolic_sizes_strides()) return hash;
    for (const int64_t size : tensor->sizes_default()) hash = mix(hash, size + 4);
    return hash;
}

inline uint64_t hash_input(uint64_t hash, const c10::IValue& input) {
    if (input.isTensor()) return hash_tensor(hash, input.unsafeToTensorImpl());
    for (const auto& each : listed(input)) {
        if (each.isTensor()) hash = hash_tensor(hash, each.unsafeToTensorImpl());
    }
    return mix(hash, input.isList() ? 1 : input.isScalar() ? 2 : 3);
}

inline std::string shape_text(const c10::IValue& input) {
    std::string text;
    if (input.isTensor()) {
        for (const int64_t size : shape_of(input.unsafeToTensorImpl()))
            text += std::to_string(size) + ',';
    }
    for (const auto& each : listed(input)) text += '[' + shape_text(each) + "],";
    if (!text.empty()) text.pop_back();
    return text;
}

// In Kineto's words, so that a live run and an imported trace agree.
inline std::string dtype_text(const c10::IValue& input) {
    if (input.isTensor())
        return input.toTensor().defined() ? std::string(input.toTensor().dtype().name()) : "";
    if (input.isTensorList()) return "TensorList";
    if (input.isIntList() || input.isDoubleList() || input.isBoolList()) return "ScalarList";
    return input.isScalar() ? "Scalar" : "";
}

// A whole number, a truth or a list of those, as Kineto's "Concrete Inputs" has it. Else empty.
inline std::string value_text(const c10::IValue& input) {
    if (input.isBool()) return input.toBool() ? "True" : "False";
    if (input.isInt()) return std::to_string(input.toInt());
    if (!input.isList()) return "";
    std::string text;
    for (const auto& each : input.toListRef()) text += (text.empty() ? "" : ", ") + value_text(each);
    return '[' + text + ']';
}

// Empty for all but a sparse tensor.
inline std::string nonzeros_text(const c10::IValue& input) {
    if (!input.isTensor() || !input.unsafeToTensorImpl()->key_set().has_any(kSparse)) return "";
    const int64_t count = nonzeros_of(input.unsafeToTensorImpl());
    return count < 0 ? "?" : std::to_string(count);
}

inline std::string layout_text(const c10::IValue& input) {
    if (!input.isTensor() || shape_of(input.unsafeToTensorImpl()).size() < 4) return "";
    return is_channels_last(input.unsafeToTensorImpl()) ? "channels_last" : "channels_first";
}

inline uint64_t hash_value(uint64_t hash, const c10::IValue& input) {
    if (input.isTensor()) return mix(hash, is_channels_last(input.unsafeToTensorImpl()));
    if (input.isBool()) return mix(hash, input.toBool() + 1);
    if (input.isInt()) return mix(hash, input.toInt() + 3);
    if (input.isList()) {
        for (const auto& each : input.toListRef()) hash = hash_value(hash, each);
    }
    return hash;
}

[[gnu::noinline]] inline uint64_t hash_values(uint64_t hash, Inputs inputs) {
    for (const auto& input : inputs) hash = hash_value(hash, input);
    return hash;
}

// The operators whose FLOPs or meaning depend on such values. vocabulary/torch_operators.py has the same.
inline bool has_telling_values(const char* name, Inputs inputs) {
    // The count spares nearly all operators the comparison of names.
    if (inputs.size() < 7) return inputs.size() == 3 && inputs[2].isBool() && !std::strcmp(name, "aten::_softmax");
    const auto starts = [](const char* text, std::string_view start) {
        return *text == start[0] && !std::strncmp(text, start.data(), start.size());
    };
    if (!starts(name, "aten::")) return starts(name, "flash_attn::") || starts(name, "torch_attn::");
    if (name[6] != '_') return starts(name + 6, "convolution");
    name += 7;
    return starts(name, "flash_attention_") || starts(name, "efficient_attention_") ||
           starts(name, "cudnn_attention_") ||
           (starts(name, "scaled_dot_product_") && !std::strstr(name, "_math"));
}

// One text for each input, joined by `;`. Empty if they all are.
inline std::string describe(Inputs inputs, std::string (*text_of)(const c10::IValue&)) {
    std::string text;
    for (const auto& input : inputs) text += text_of(input) + ';';
    return text.size() == inputs.size() ? "" : text.substr(0, text.size() - 1);
}

// A label's `details`, as vocabulary/torch_operators.py describes them.
inline std::string details_text(const char* name, Inputs inputs) {
    std::string text;
    const auto add = [&](const char* key, const std::string& value) {
        if (!value.empty()) text += (text.empty() ? "{\"" : ", \"") + std::string(key) + "\": \"" + value + '"';
    };
    const auto has_no_data = [](const auto& each) { return each.isTensor() && is_meta(each.unsafeToTensorImpl()); };
    if (has_telling_values(name, inputs)) add("values", describe(inputs, value_text));
    if (!std::strcmp(name, "aten::convolution")) add("layouts", describe(inputs, layout_text));
    add("nonzeros", describe(inputs, nonzeros_text));
    if (std::any_of(inputs.begin(), inputs.end(), has_no_data)) add("device", "meta");
    return text.empty() ? text : text + '}';
}

}  // namespace collector
