/* The module `_moments`: what statistics.py needs of float32 values, in one pass and no GIL. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <math.h>

#if defined(__x86_64__) && defined(__GLIBC__)
#define FOR_EACH_PROCESSOR __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define FOR_EACH_PROCESSOR
#endif

enum { LANES = 32 }; /* running results that do not depend on each other, so they become vectors */

typedef struct {
    float low[LANES], high[LANES];
    double sum[LANES], squares[LANES]; /* no float32's square leaves a double's range */
} Lanes;

static inline void add(Lanes *lanes, int lane, const char *bytes) {
    float value;
    memcpy(&value, bytes, sizeof value); /* a tensor may start at any byte */
    lanes->low[lane] = value < lanes->low[lane] ? value : lanes->low[lane];
    lanes->high[lane] = value > lanes->high[lane] ? value : lanes->high[lane];
    lanes->sum[lane] += value;
    lanes->squares[lane] += (double)value * value;
}

FOR_EACH_PROCESSOR static Lanes scan(const char *bytes, size_t count) {
    Lanes lanes = {0};
    for (int lane = 0; lane < LANES; lane++) {
        lanes.low[lane] = INFINITY;
        lanes.high[lane] = -INFINITY;
    }
    for (; count >= LANES; count -= LANES, bytes += LANES * sizeof(float))
        for (int lane = 0; lane < LANES; lane++) add(&lanes, lane, bytes + lane * sizeof(float));
    for (; count; count--, bytes += sizeof(float)) add(&lanes, 0, bytes);
    return lanes;
}

static PyObject *moments(PyObject *module, PyObject *values) {
    Py_buffer view;
    Lanes lanes;
    if (PyObject_GetBuffer(values, &view, PyBUF_SIMPLE) < 0) return NULL;
    Py_BEGIN_ALLOW_THREADS
    lanes = scan(view.buf, view.len / sizeof(float));
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&view);
    double low = INFINITY, high = -INFINITY, sum = 0, squares = 0;
    for (int lane = 0; lane < LANES; lane++) {
        if (lanes.low[lane] < low) low = lanes.low[lane];
        if (lanes.high[lane] > high) high = lanes.high[lane];
        sum += lanes.sum[lane];
        squares += lanes.squares[lane];
    }
    return Py_BuildValue("dddd", low, high, sum, squares);
}

static PyMethodDef methods[] = {
    {"moments", moments, METH_O,
     "The least, the greatest, the sum and the sum of squares of contiguous float32 values.\n"
     "The last is finite if and only if all the values are."},
    {0},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_moments", .m_methods = methods};

PyMODINIT_FUNC PyInit__moments(void) { return PyModule_Create(&definition); }
