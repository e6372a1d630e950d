/* The sub-kernels of the example, as a compiler would put them in a binary of their own. */
#include <stddef.h>

typedef struct {
    float *values;
    const long *indices;
    size_t count;
} arguments;

void scale(const arguments *given);
void gather(const arguments *given);
void clamp(const arguments *given);
