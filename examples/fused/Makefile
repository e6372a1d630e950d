COLLECTOR ?= collector
OUT ?= build
CFLAGS = -std=c11 -g -O1 -Wall -Wextra -Werror

.PHONY: all run
all: $(OUT)/fused $(OUT)/libkernels.so

# Both commands end with a failing status here: the job dies, and there is a fault to show.
run: all
	-$(COLLECTOR) run -o $(OUT)/run-$$$$ $(OUT)/fused $(OUT)/libkernels.so; \
	$(COLLECTOR) faults $(OUT)/run-$$$$

$(OUT)/fused: main.c kernels.h | $(OUT)
	$(CC) $(CFLAGS) -I"$$($(COLLECTOR) header --dir)" main.c -o $@ -pthread -ldl

$(OUT)/libkernels.so: kernels.c kernels.h | $(OUT)
	$(CC) $(CFLAGS) -shared -fPIC kernels.c -o $@

$(OUT):
	mkdir -p $@
