/* Does what its argument names with signals, threads, forks and limits, and ends with 0 if it can. */
#include "common.h"

#include <assert.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>

enum { PAGE = 4096, RIGHTS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE };

static struct ibv_context *context;
static struct ibv_comp_channel *channel;
static struct ibv_pd *pd;
static struct ibv_cq *cq;
static struct ibv_qp *qp;
static struct ibv_mr *mr;

static char *pages(size_t count)
{
	char *start = mmap(NULL, count * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	MUST(start != MAP_FAILED);
	return start;
}

static void set_up(void)
{
	context = open_first_card();
	MUST((pd = ibv_alloc_pd(context)) && (channel = ibv_create_comp_channel(context)));
	MUST(cq = ibv_create_cq(context, 64, NULL, channel, 0));
	MUST(mr = ibv_reg_mr(pd, pages(1), PAGE, RIGHTS));
	struct ibv_qp_init_attr_ex init = {
		.send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC, .cap = { 4, 4, 1, 1, 0 }, .pd = pd,
		.comp_mask = IBV_QP_INIT_ATTR_PD, .send_ops_flags = IBV_QP_EX_WITH_SEND,
	};
	if (is("no-end-of-batch"))
		init.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
	MUST(qp = ibv_create_qp_ex(context, &init));
	connect_to(qp, qp);
}

/* Runs `body` in a child, and gives its wait status. */
static int in_child(void (*body)(void))
{
	int status;
	pid_t child = fork();
	if (!child)
		body(), exit(0);
	MUST(waitpid(child, &status, 0) == child);
	return status;
}

static void clean_up_and_exit(int signal)
{
	(void)signal;
	exit(ibv_dereg_mr(mr));
}

static void poll_once(void)
{
	ibv_poll_cq(cq, 1, &(struct ibv_wc){ 0 });
}

static void poll_until_signalled(void)
{
	set_up();
	signal(SIGVTALRM, clean_up_and_exit);
	MUST(!setitimer(ITIMER_VIRTUAL, &(struct itimerval){ .it_value.tv_usec = 5000 }, NULL));
	for (;;)
		poll_once();
}

static void *post_while_cancelled(void *unused)
{
	pthread_cancel(pthread_self());
	MUST(try_post(qp, mr, IBV_WR_SEND, IBV_SEND_INLINE, 4000));
	pthread_testcancel();
	return unused;
}

static void overfill(void)
{
	set_up();
	MUST(!setrlimit(RLIMIT_CORE, &(struct rlimit){ 0 }));
	for (;;)
		assert(!try_post(qp, mr, IBV_WR_RDMA_WRITE, IBV_SEND_SIGNALED, 8));
}

static void run_out_of_memory(void)
{
	void *volatile kept;
	MUST(!setrlimit(RLIMIT_AS, &(struct rlimit){ 0 }));
	for (size_t size = 1 << 20; size; size = size > 1024 ? size / 2 : size - 8)
		while ((kept = malloc(size)))
			continue;
	MUST(try_post(qp, mr, IBV_WR_SEND, IBV_SEND_INLINE, 4000) == ENOMEM);
	while (ibv_reg_mr(pd, mr->addr, 64, 0))
		continue;
	MUST(errno == ENOMEM);
	MUST(!try_post(qp, mr, IBV_WR_RDMA_WRITE, IBV_SEND_SIGNALED, 8) && !next_status(cq));
}

static void run_out_of_mappings(void)
{
	long most;
	FILE *limit = fopen("/proc/sys/vm/max_map_count", "r");
	MUST(limit && fscanf(limit, "%ld", &most) == 1);
	char *next = mmap(NULL, (most + 8) * PAGE, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	MUST(next != MAP_FAILED);
	while (!madvise(next += 2 * PAGE, PAGE, MADV_DONTFORK))
		continue;
	usleep(500000); /* The checker's own thread wakes meanwhile. */
	MUST(!ibv_reg_mr(pd, next + 2 * PAGE, PAGE, 0));
	while (ibv_create_cq(context, 4096, NULL, NULL, 0))
		continue;
}

int main(int count, char **arguments)
{
	MUST(count == 2);
	scenario = arguments[1];
	if (is("verb-in-handler")) {
		for (int round = 0; round < 6; round++)
			MUST(!in_child(poll_until_signalled));
		return 0;
	}
	if (is("assertion"))
		return WTERMSIG(in_child(overfill)) != SIGABRT;
	if (is("mappings"))
		MUST(!ibv_fork_init());

	set_up();
	if (is("last-thread-ends")) {
		pthread_exit(NULL);
	} else if (is("cancelled")) {
		pthread_t thread;
		void *result;
		MUST(!pthread_create(&thread, NULL, post_while_cancelled, NULL));
		MUST(!pthread_join(thread, &result) && result == PTHREAD_CANCELED);
		MUST(!try_post(qp, mr, IBV_WR_RDMA_WRITE, IBV_SEND_SIGNALED, 8) && !next_status(cq));
	} else if (is("no-memory")) {
		run_out_of_memory();
	} else if (is("mremap")) {
		char *start = pages(3);
		MUST(ibv_reg_mr(pd, start + PAGE, PAGE, 0));
		MUST(mremap(start, 3 * PAGE, 9 * PAGE, MREMAP_MAYMOVE) != MAP_FAILED);
	} else if (is("daemon")) {
		in_child(poll_once);
	} else if (is("mappings")) {
		run_out_of_mappings();
	} else if (is("query-after-destroy") || is("query-null")) {
		MUST(!ibv_destroy_qp(qp));
		expect_a_crash();
		ibv_query_qp(is("query-null") ? NULL : qp, &(struct ibv_qp_attr){ 0 }, IBV_QP_STATE,
			     &(struct ibv_qp_init_attr){ 0 });
	} else if (is("busy-channel")) {
		MUST(ibv_destroy_comp_channel(channel) == EBUSY);
	} else if (is("acknowledged-too-many")) {
		ibv_ack_cq_events(cq, 1);
		end_when_told(99);
		MUST(!ibv_destroy_qp(qp) && !ibv_destroy_cq(cq));
	} else if (is("no-end-of-batch")) {
		end_when_told(99);
		ibv_wr_start(ibv_qp_to_qp_ex(qp));
		ibv_wr_start(ibv_qp_to_qp_ex(qp));
	} else {
		MUST(is("nothing"));
	}
	return 0;
}
