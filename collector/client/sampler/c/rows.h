/* Gathers the rows of a stored table, and writes them to a lane as one `Rows` packet. */
#include <stdbool.h>
#include <stdlib.h>

#include "ring.h"

enum { MOST_COLUMNS = 7, COLUMN_BYTES = 256 << 10, LONGEST_VALUE_BYTES = 1100 };

/* The values of one column, in msgpack. Pages that are never written cost no memory. */
typedef struct {
    size_t size;
    unsigned char data[COLUMN_BYTES];
} Column;

typedef struct {
    const char *const *names; /* the table's, then its columns', then NULL */
    uint32_t count, next_column;
    Column columns[MOST_COLUMNS];
} Rows;

static bool has_room_for_two_rows(const Rows *rows) {
    for (int i = 0; rows->names[i + 1]; i++) {
        if (rows->columns[i].size + 2 * LONGEST_VALUE_BYTES > COLUMN_BYTES) return false;
    }
    return true;
}

/* Values are added from left to right, and the last one completes a row. */
static Column *next_column(Rows *rows) {
    Column *column = &rows->columns[rows->next_column++];
    if (!rows->names[rows->next_column + 1]) rows->next_column = 0, rows->count++;
    return column;
}

static void put_tag(Column *column, int tag, uint64_t value, size_t bytes) {
    column->size += collector_pack(column->data + column->size, tag, value, bytes);
}

static void put_text(Column *column, const char *text) {
    const size_t size = strlen(text);
    put_tag(column, 0xda, size, 2);
    memcpy(column->data + column->size, text, size);
    column->size += size;
}

/* Below zero is null. */
static void add_number(Rows *rows, int64_t value) {
    Column *column = next_column(rows);
    if (value < 0) put_tag(column, 0xc0, 0, 0);
    else if (value >> 32) put_tag(column, 0xcf, (uint64_t)value, 8);
    else put_tag(column, 0xce, (uint64_t)value, 4);
}

static void add_id(Rows *rows, uint32_t id) { add_number(rows, id ? (int64_t)id : -1); }

static void add_truth(Rows *rows, bool value) { put_tag(next_column(rows), value ? 0xc3 : 0xc2, 0, 0); }

/* NULL is null. */
static void add_text(Rows *rows, const char *text) {
    if (text) put_text(next_column(rows), text);
    else add_number(rows, -1);
}

static void clear_rows(Rows *rows) {
    rows->count = 0;
    for (int i = 0; rows->names[i + 1]; i++) rows->columns[i].size = 0;
}

static size_t short_text(unsigned char *to, const char *text) {
    to[0] = (unsigned char)(0xa0 | strlen(text));
    memcpy(to + 1, text, strlen(text));
    return 1 + strlen(text);
}

/* Returns false, and keeps the rows, if the lane has no room. */
static bool write_rows(Rows *rows, collector_lane *lane) {
    if (!rows->count) return true;
    static const char *const start[] = {"type", "rows", "table", NULL, "columns"};
    unsigned char length[4], head[96] = {0x84, 0xa1, 'v', 1}, titles[MOST_COLUMNS][40];
    collector_piece pieces[2 + 2 * MOST_COLUMNS] = {{length, 4}, {head, 4}};
    size_t count = 2, total = 0;
    for (int i = 0; i < 5; i++)
        pieces[1].size += short_text(head + pieces[1].size, start[i] ? start[i] : rows->names[0]);
    for (int i = 0; rows->names[i + 1]; i++) {
        size_t size = short_text(titles[i], rows->names[i + 1]);
        size += collector_pack(titles[i] + size, 0xdd, rows->count, 4);
        pieces[count++] = (collector_piece){titles[i], size};
        pieces[count++] = (collector_piece){rows->columns[i].data, rows->columns[i].size};
    }
    head[pieces[1].size++] = (unsigned char)(0x80 | (count - 2) / 2);
    for (size_t i = 1; i < count; i++) total += pieces[i].size;
    for (int i = 0; i < 4; i++) length[i] = (unsigned char)(total >> 8 * i);
    if (!collector_write(lane, COLLECTOR_PACKETS, pieces, count)) return false;
    clear_rows(rows);
    return true;
}
