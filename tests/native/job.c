/* Uses the whole client from several threads. It is C11 and C++17 alike. */
#include "collector.h"

#include <sys/wait.h>

static collector_client *client;

static void *work(void *name) {
    static const float values[700000] = {1.5f};
    const uint64_t shape[] = {7, 100000};
    const collector_tensor tensor = {"input.0", "float32", shape, 2, values, sizeof values};
    const uint32_t outer = collector_label(client, (const char *)name, "range");
    const uint32_t inner = collector_label(client, "inner", "api");
    collector_span around, span;
    collector_begin(client, &around, outer);
    for (int i = 0; i < 5000; i++) {
        collector_begin(client, &span, inner);
        collector_end(&span);
    }
    collector_end(&around);
    for (int i = 0; i < 5; i++) collector_dump(client, "gemm", -1, &tensor, 1);
    collector_launch(client, "other", 0, NULL, 0);
    return NULL;
}

int main(void) {
    static char names[3][2] = {"a", "b", "c"};
    pthread_t threads[3];
    char folder[4096];
    client = collector_connect(NULL, NULL);
    collector_set_step(client, 7);
    for (int i = 0; i < 3; i++) pthread_create(&threads[i], NULL, work, names[i]);
    for (int i = 0; i < 3; i++) pthread_join(threads[i], NULL);
    if (!fork()) _exit(work(names[0]) != NULL);
    wait(NULL);
    for (int i = 0; i < 21; i++) {
        const int is_captured = collector_launch(client, "gemm", 1, folder, sizeof folder);
        const int should_stop = collector_launch_done(client, 1);
        if (i == 0 || i == 20) printf("%d %d %d\n", is_captured, !access(folder, W_OK), should_stop);
    }
    const collector_core core = {"cpu", 3, 16, 32, 0, 1, 0, 2};
    const collector_fault fault = {"plain", "test", &core, 1, NULL, 0, "/absent", 0};
    const collector_layout layout = {"empty", 0, 0, NULL, 0, NULL, 0};
    collector_register_layout(client, &layout);
    collector_report_fault(client, &fault);
    printf("%d\n", collector_flush(client));
    collector_close(client);
    return 0;
}
