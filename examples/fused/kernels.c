#include "kernels.h"

void scale(const arguments *given) {
    for (size_t i = 0; i < given->count; i++) given->values[i] *= 2;
}

void gather(const arguments *given) {
    for (size_t i = 0; i < given->count; i++)
        given->values[i] = given->values[given->indices[i]]; /* trusts its indices */
}

void clamp(const arguments *given) {
    for (size_t i = 0; i < given->count; i++)
        if (given->values[i] > 1) given->values[i] = 1;
}
