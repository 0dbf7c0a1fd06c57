/*
 * Stands in for a release of libibverbs whose operation table has one more member than the system's,
 * at the position in $NEW_SLOT. Says on standard output if a provider registers.
 */
#include <dlfcn.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#define SLOTS 128
#define REAL(name) ((__typeof__(name) *)dlsym(dlopen(getenv("REAL"), RTLD_NOW), #name))

bool verbs_allow_disassociate_destroy;

void REGISTER(const void *operations)
{
	printf("registered %s\n", *(const char *const *)operations);
}

void verbs_set_ops(void *context, void *const *given)
{
	void *known[SLOTS];
	for (int slot = 0; slot < SLOTS; slot++)
		known[slot] = given[slot + (slot >= atoi(getenv("NEW_SLOT")))];
	REAL(verbs_set_ops)(context, known);
}

void *_verbs_init_and_alloc_context(void *device, int fd, size_t size, void *offset, uint32_t id)
{
	return REAL(_verbs_init_and_alloc_context)(device, fd, size, offset, id);
}

void verbs_uninit_context(void *context) { REAL(verbs_uninit_context)(context); }
void *ibv_qp_to_qp_ex(void *qp) { return REAL(ibv_qp_to_qp_ex)(qp); }
int ibv_dontfork_range(void *start, size_t size) { return REAL(ibv_dontfork_range)(start, size); }
int ibv_dofork_range(void *start, size_t size) { return REAL(ibv_dofork_range)(start, size); }
