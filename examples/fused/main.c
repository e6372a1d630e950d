/* A fused entry runs three sub-kernels, and in the third step one reads far out of bounds.
 *
 *   make -C examples/fused run
 */
#include "collector.h"

#include <dlfcn.h>
#include <link.h>
#include <signal.h>
#include <ucontext.h>

#include "kernels.h"

enum { NODES = 3, LAUNCHED = 2, FINISHED = 3 };

static const char *const names[NODES] = {"scale", "gather", "clamp"};
static void (*kernels[NODES])(const arguments *);
static collector_client *client;
static arguments given;
static volatile uint64_t condition; /* what a device keeps in its condition register */

static void fused_entry(void) {
    for (uint64_t node = 0; node < NODES; node++) {
        condition = node << 8 | LAUNCHED;
        kernels[node](&given);
        condition = node << 8 | FINISHED;
    }
}

static void on_fault(int number, siginfo_t *info, void *context) {
    const uint64_t pc = (uint64_t)((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP];
    const collector_core core = {
        .type = "cpu", .start_pc = (uintptr_t)fused_entry, .pc = pc, .condition = condition};
    const collector_piece memory = {&given, sizeof given};
    const collector_fault fault = {.kernel = "fused_entry", .cause = "SIGSEGV", .cores = &core,
                                   .core_count = 1, .memory = &memory, .memory_count = 1};
    collector_report_fault(client, &fault);
    (void)number, (void)info; /* on return the instruction faults again, and that ends the process */
}

/* Loads the sub-kernels, and tells the collector where the loader has put them. */
static int load(const char *path) {
    collector_node nodes[NODES];
    collector_task tasks[NODES];
    void *library = dlopen(path, RTLD_NOW);
    for (size_t i = 0; library && i < NODES; i++) {
        void *code = dlsym(library, names[i]);
        const ElfW(Sym) *symbol;
        Dl_info found;
        if (!code || !dladdr1(code, &found, (void **)&symbol, RTLD_DL_SYMENT)) return 0;
        memcpy(&kernels[i], &code, sizeof code);
        nodes[i] = (collector_node){
            names[i], path, symbol->st_value, {{"cpu", symbol->st_size, {(uintptr_t)code}}}};
        tasks[i] = (collector_task){"cpu", "loop", i, 1, (uintptr_t)&given, sizeof given, 0, 0};
    }
    const collector_layout layout = {"fused_entry", 1, 0, nodes, NODES, tasks, NODES};
    if (library) collector_register_layout(client, &layout);
    return library != NULL;
}

int main(int count, char **words) {
    static float values[4] = {1, 2, 3, 4};
    static long indices[4] = {3, 2, 1, 0};
    char path[4096];
    client = collector_connect(NULL, NULL);
    if (count != 2 || !realpath(words[1], path) || !load(path)) {
        fputs("usage: fused libkernels.so\n", stderr);
        return 2;
    }
    const struct sigaction action = {.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO | SA_RESETHAND};
    sigaction(SIGSEGV, &action, NULL);

    const uint32_t label = collector_label(client, "fused_entry", "op");
    given = (arguments){values, indices, 4};
    for (int step = 0; step < 3; step++) {
        collector_span span;
        collector_set_step(client, step);
        if (step == 2) indices[2] = 1L << 44;
        collector_begin(client, &span, label);
        fused_entry();
        collector_end(&span);
    }
    collector_close(client);
    return 0;
}
