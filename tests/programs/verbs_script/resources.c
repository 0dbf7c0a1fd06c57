#include <sys/mman.h>

#include "script.h"

enum { PAGE = 4096, WRITABLE = IBV_ACCESS_LOCAL_WRITE };

static void try_region(const char *name, void *start, size_t length, uint64_t iova, unsigned access)
{
	printf("register %s with access %#x", name, access);
	struct ibv_mr *mr = MADE(ibv_reg_mr_iova2(pd, start, length, iova, access));
	NEED(!mr || !ibv_dereg_mr(mr));
}

void register_memory(void)
{
	/* Two pages to write, one to read, one that forbids both, and a hole. */
	char *pages = mmap(NULL, 5 * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	NEED(pages != MAP_FAILED);
	NEED(!mprotect(pages + 2 * PAGE, PAGE, PROT_READ) && !mprotect(pages + 3 * PAGE, PAGE, PROT_NONE));
	NEED(!munmap(pages + 4 * PAGE, PAGE));
	const uint64_t at = (uintptr_t)pages;

	try_region("a hole", pages + 4 * PAGE, PAGE, at, 0);
	for (unsigned access = 0; access < 32; access++)
		try_region("a page", pages, PAGE, at, access);
	const unsigned rare[] = {IBV_ACCESS_ZERO_BASED, IBV_ACCESS_ON_DEMAND, IBV_ACCESS_HUGETLB,
				 1 << 12, IBV_ACCESS_RELAXED_ORDERING, 1 << 30};
	EACH(i, rare)
		try_region("a page", pages, PAGE, at, WRITABLE | rare[i]);
	try_region("nothing", pages, 0, at, WRITABLE);
	try_region("nothing in mid-page", pages + 8, 0, at + 8, WRITABLE);
	try_region("address 0", NULL, PAGE, 0, WRITABLE);
	try_region("all addresses", pages, SIZE_MAX, at, WRITABLE);
	try_region("across pages", pages + PAGE - 1, 2, at + PAGE - 1, WRITABLE);
	try_region("at another address", pages + 8, PAGE, 8, WRITABLE);
	try_region("at another offset", pages + 8, PAGE, 16, WRITABLE);
	const unsigned rights[] = {0, IBV_ACCESS_REMOTE_READ, WRITABLE, IBV_ACCESS_MW_BIND};
	EACH(i, rights) {
		try_region("a read-only page", pages + 2 * PAGE, PAGE, at, rights[i]);
		try_region("a forbidden page", pages + 3 * PAGE, PAGE, at, rights[i]);
	}

	struct ibv_pd *other = ibv_alloc_pd(context);
	NEED(other);
	struct ibv_mr *mr = ibv_reg_mr(other, pages, PAGE, WRITABLE);
	NEED(mr);
	printf("free a PD that has a region"), NEED(!DONE(ibv_dealloc_pd(other)));
	printf("reregister with other rights");
	DONE(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, WRITABLE | IBV_ACCESS_REMOTE_READ));
	printf("reregister with wrong rights");
	DONE(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, IBV_ACCESS_REMOTE_WRITE));
	printf("reregister elsewhere");
	DONE(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, pages + PAGE, PAGE, 0));
	printf("reregister in another PD"), DONE(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_PD, pd, NULL, 0, 0));
	printf("deregister"), DONE(ibv_dereg_mr(mr));

	for (int type = 0; type <= 3; type++) {
		printf("allocate a window of type %d", type);
		struct ibv_mw *window = MADE(ibv_alloc_mw(other, type));
		if (window) {
			printf("free a PD that has a window of type %d", type);
			NEED(!DONE(ibv_dealloc_pd(other)) && !ibv_dealloc_mw(window));
		}
	}
	printf("free a PD that is empty again"), DONE(ibv_dealloc_pd(other));
}

void create_cqs(void)
{
	const int sizes[] = {-1, 0, 1, 2, 63, 64, 1000, limits.max_cqe + 1};
	EACH(i, sizes) {
		printf("create a CQ of %d", sizes[i]);
		struct ibv_cq *one = MADE(ibv_create_cq(context, sizes[i], NULL, NULL, 0));
		if (one) {
			printf("CQ of %d: cqe=%d\n", sizes[i], one->cqe);
			NEED(!ibv_destroy_cq(one));
		}
	}
	const int vectors[] = {context->num_comp_vectors - 1, context->num_comp_vectors, -1};
	EACH(i, vectors) {
		printf("create a CQ on %s vector", (const char *[]){"the last", "the next", "a negative"}[i]);
		struct ibv_cq *one = MADE(ibv_create_cq(context, 8, NULL, NULL, vectors[i]));
		NEED(!one || !ibv_destroy_cq(one));
	}

	struct ibv_comp_channel *channel = ibv_create_comp_channel(context);
	NEED(channel);
	struct ibv_cq *one = ibv_create_cq(context, 8, NULL, channel, 0);
	NEED(one);
	printf("destroy a channel that has a CQ"), NEED(!DONE(ibv_destroy_comp_channel(channel)));
	const int new_sizes[] = {15, 100, 3, limits.max_cqe + 1};
	EACH(i, new_sizes) {
		printf("resize to %d", new_sizes[i]), DONE(ibv_resize_cq(one, new_sizes[i]));
		printf("after resizing to %d: cqe=%d\n", new_sizes[i], one->cqe);
	}
	struct ibv_modify_cq_attr moderation = {IBV_CQ_ATTR_MODERATE, {4, 100}};
	printf("moderate"), DONE(ibv_modify_cq(one, &moderation));
	moderation.attr_mask = 2;
	printf("modify an unknown attribute of a CQ"), DONE(ibv_modify_cq(one, &moderation));
	NEED(!ibv_destroy_cq(one) && !ibv_destroy_comp_channel(channel));

	const uint64_t wanted[] = {0, IBV_WC_EX_WITH_COMPLETION_TIMESTAMP};
	const uint32_t flags[] = {0, IBV_CREATE_CQ_ATTR_SINGLE_THREADED, IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN};
	EACH(i, wanted) EACH(j, flags) {
		struct ibv_cq_init_attr_ex attr = {.cqe = 8, .wc_flags = wanted[i],
			.comp_mask = IBV_CQ_INIT_ATTR_MASK_FLAGS, .flags = flags[j]};
		printf("create an extended CQ with fields %#x and flags %#x", (unsigned)wanted[i], flags[j]);
		struct ibv_cq_ex *extended = MADE(ibv_create_cq_ex(context, &attr));
		NEED(!extended || !ibv_destroy_cq(ibv_cq_ex_to_cq(extended)));
	}
}

static void print_srq(const char *name, struct ibv_srq *srq)
{
	struct ibv_srq_attr attr;
	NEED(!ibv_query_srq(srq, &attr));
	printf("query %s:", name);
	FIELD(attr, max_wr), FIELD(attr, max_sge), FIELD(attr, srq_limit), puts("");
}

void create_srqs(void)
{
	const uint32_t most = limits.max_srq_wr, sges = limits.max_srq_sge;
	const struct ibv_srq_attr sizes[] = {{0, 1, 0}, {1, 0, 0}, {1, 1, 0}, {7, 3, 0}, {8, 4, 0}, {100, 2, 5},
		{most, 1, 0}, {most + 1, 1, 0}, {4, sges, 0}, {4, sges + 1, 0}, {4, 65, 0}};
	EACH(i, sizes) {
		char name[64];
		snprintf(name, sizeof name, "an SRQ of %u by %u", sizes[i].max_wr, sizes[i].max_sge);
		struct ibv_srq_init_attr init = {.attr = sizes[i]};
		printf("create %s", name);
		struct ibv_srq *srq = MADE(ibv_create_srq(pd, &init));
		if (!srq)
			continue;
		printf("%s:", name), FIELD(init.attr, max_wr), FIELD(init.attr, max_sge), puts("");
		print_srq(name, srq);
		NEED(!ibv_destroy_srq(srq));
	}

	struct ibv_srq *srq = ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = {15, 1, 0}});
	NEED(srq);
	printf("grow an SRQ"), DONE(ibv_modify_srq(srq, &(struct ibv_srq_attr){.max_wr = 64}, IBV_SRQ_MAX_WR));
	printf("modify nothing of an SRQ"), DONE(ibv_modify_srq(srq, &(struct ibv_srq_attr){0}, 0));
	for (int i = 0; i < 15; i++) {
		struct ibv_recv_wr receive = {0}, *refused;
		NEED(!ibv_post_srq_recv(srq, &receive, &refused));
	}
	const uint32_t marks[] = {1, 15, 17, 0};
	EACH(i, marks) {
		char name[64];
		snprintf(name, sizeof name, "an SRQ limit of %u", marks[i]);
		printf("set %s", name);
		DONE(ibv_modify_srq(srq, &(struct ibv_srq_attr){.srq_limit = marks[i]}, IBV_SRQ_LIMIT));
		print_srq(name, srq);
	}
	NEED(!ibv_destroy_srq(srq));
}

void create_address_handles(void)
{
	const struct ibv_ah_attr addresses[] = {
		{.dlid = 3, .port_num = 1},
		{.dlid = 0, .port_num = 1},
		{.dlid = 3, .port_num = 2, .sl = 15, .static_rate = IBV_RATE_10_GBPS},
		{.dlid = 3, .port_num = 3},
		{.dlid = 3, .port_num = 1, .is_global = 1, .grh = {.hop_limit = 1}},
	};
	EACH(i, addresses) {
		printf("create address handle %zu", i);
		struct ibv_ah *handle = MADE(ibv_create_ah(pd, (struct ibv_ah_attr *)&addresses[i]));
		NEED(!handle || !ibv_destroy_ah(handle));
	}
}
