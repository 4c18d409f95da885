/* Reads COUNT buffers, calls `tested` on them, and writes the status and the buffers back. */
#define _DEFAULT_SOURCE 1
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "tested.h"

/* Exactly this many bytes. Without valgrind to watch, they end where a forbidden page begins. */
static char *take(size_t size) {
#ifdef PLAIN_MALLOC
    return (char *)malloc(size);
#else
    size_t page = (size_t)sysconf(_SC_PAGESIZE), whole = (size + page - 1) / page * page;
    char *start = (char *)mmap(NULL, whole + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANON, -1, 0);
    if (start == MAP_FAILED || mprotect(start + page, whole, PROT_READ | PROT_WRITE)) return NULL;
    memset(start + page, 0xff, size < (1 << 24) ? whole : 0);
    return start + page + whole - size;
#endif
}

static char *buffers[COUNT + 1];

int main(void) {
    int64_t sizes[COUNT + 1];
    for (int at = 0; at != COUNT; at++) {
        if (fread(&sizes[at], sizeof sizes[at], 1, stdin) != 1) return 2;
        buffers[at] = take((size_t)sizes[at]);
        if (fread(buffers[at], 1, (size_t)sizes[at], stdin) != (size_t)sizes[at]) return 2;
    }
    size_t bytes = tested_workspace_bytes(SIZES);
    /* Its last byte is never needed. Without it, a guarded workspace starts at an odd address. */
    buffers[COUNT] = bytes == SIZE_MAX ? NULL : take(bytes - 1);
    int status = tested(ARGUMENTS buffers[COUNT]);
    printf("%d %s%c", status, tested_error(status), 0);
    for (int at = 0; at != COUNT; at++) fwrite(buffers[at], 1, (size_t)sizes[at], stdout);
    return 0;
}
