/* Builds the protocol's frames in a buffer of the caller's, and finds fields in the service's.
 * Nothing here allocates or locks. Include it after ring.h. */
#ifndef COLLECTOR_FRAMES_H
#define COLLECTOR_FRAMES_H

/* `size` goes on counting past `capacity`, which tells how much room is needed. */
typedef struct {
    unsigned char *data;
    size_t size, capacity;
} collector_frame;

static inline void collector_put(collector_frame *f, const void *data, size_t size) {
    if (size && f->size + size <= f->capacity) memcpy(f->data + f->size, data, size);
    f->size += size;
}

static inline void collector_put_tag(collector_frame *f, int tag, uint64_t value, size_t bytes) {
    unsigned char packed[9];
    collector_put(f, packed, collector_pack(packed, tag, value, bytes));
}

static inline void collector_put_string(collector_frame *f, const char *text) {
    size_t size = 0;
    while (text && text[size] && size < COLLECTOR_MAX_TEXT_BYTES) size++;
    collector_put_tag(f, 0xda, size, 2);
    collector_put(f, text, size);
}

/* Each of these adds a key and its value to a map. */
static inline void collector_put_tagged(collector_frame *f, const char *key, int tag, uint64_t value,
                                        size_t bytes) {
    collector_put_string(f, key);
    collector_put_tag(f, tag, value, bytes);
}

static inline void collector_put_signed(collector_frame *f, const char *key, int64_t value) {
    collector_put_tagged(f, key, 0xd3, (uint64_t)value, 8);
}

static inline void collector_put_unsigned(collector_frame *f, const char *key, uint64_t value) {
    collector_put_tagged(f, key, 0xcf, value, 8);
}

static inline void collector_put_flag(collector_frame *f, const char *key, int value) {
    collector_put_tagged(f, key, value ? 0xc3 : 0xc2, 0, 0);
}

static inline void collector_put_list(collector_frame *f, const char *key, size_t count) {
    collector_put_tagged(f, key, 0xdd, count, 4);
}

static inline void collector_put_text(collector_frame *f, const char *key, const char *text) {
    collector_put_string(f, key);
    collector_put_string(f, text);
}

static inline void collector_put_map(collector_frame *f, size_t fields) {
    collector_put_tag(f, 0xde, fields, 2);
}

static inline collector_frame collector_start_frame(void *buffer, size_t capacity, const char *type,
                                                    size_t fields) {
    collector_frame f = {(unsigned char *)buffer, 4, capacity};
    collector_put_map(&f, 2 + fields);
    collector_put_unsigned(&f, "v", 1);
    collector_put_text(&f, "type", type);
    return f;
}

/* `more` bytes of the frame follow outside the buffer. Returns 0 if the buffer was too small. */
static inline int collector_end_frame(collector_frame *f, size_t more) {
    if (f->size > f->capacity) return 0;
    for (int i = 0; i < 4; i++) f->data[i] = (unsigned char)((f->size - 4 + more) >> 8 * i);
    return 1;
}

/* The value after the first `key`, or NULL. The service puts free text after the other fields. */
static inline const unsigned char *collector_find(const collector_frame *f, const char *key) {
    const size_t size = strlen(key);
    for (size_t at = 0; at + size + 1 < f->size; at++) {
        if (f->data[at] == (0xa0 | size) && !memcmp(f->data + at + 1, key, size))
            return f->data + at + 1 + size;
    }
    return NULL;
}

static inline int collector_is_true(const collector_frame *f, const char *key) {
    const unsigned char *value = collector_find(f, key);
    return value && *value == 0xc3;
}

/* Copies a text field, or nothing if it is absent or does not fit. */
static inline void collector_copy_text(const collector_frame *f, const char *key, char *to,
                                       size_t capacity) {
    const unsigned char *at = collector_find(f, key), *end = f->data + f->size;
    to[0] = 0;
    if (!at || !((*at & 0xe0) == 0xa0 || *at == 0xd9 || *at == 0xda)) return;
    const size_t skip = *at == 0xda ? 3 : *at == 0xd9 ? 2 : 1;
    if (at + skip > end) return;
    const size_t size = skip == 3 ? (size_t)at[1] << 8 | at[2] : skip == 2 ? at[1] : *at & 0x1fu;
    if (size >= capacity || at + skip + size > end) return;
    memcpy(to, at + skip, size);
    to[size] = 0;
}

#endif
