/* Opens each card, sends it a few commands, and prints the library that serves it. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>

#include <infiniband/verbs.h>

int main(void)
{
	for (struct ibv_device **device = ibv_get_device_list(NULL); device && *device; device++) {
		struct ibv_context *context = ibv_open_device(*device);
		struct ibv_pd *pd = context ? ibv_alloc_pd(context) : NULL;
		Dl_info library;
		if (!pd || ibv_dealloc_pd(pd) || !dladdr((void *)context->ops.post_send, &library)) {
			perror((*device)->name);
			return 1;
		}
		printf("%s %s\n", (*device)->name, library.dli_fname);
	}
	return 0;
}
