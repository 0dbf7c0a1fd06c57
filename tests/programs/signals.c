/* Posts through a card while doing what programs do with SIGSEGV. argv[1] names the case. */
#define _GNU_SOURCE
#include <assert.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static struct ibv_comp_channel *channel;
static struct ibv_cq *cq;
static struct ibv_qp *qp;
static struct ibv_mr *mr;
static uint64_t memory[2];
static char *forbidden;
static sigjmp_buf recovery;
static volatile sig_atomic_t faults;

static void connect_to_itself(void)
{
	struct ibv_context *context = ibv_open_device(ibv_get_device_list(NULL)[0]);
	struct ibv_pd *pd = ibv_alloc_pd(context);
	struct ibv_port_attr port;

	assert(!ibv_query_port(context, 1, &port));
	mr = ibv_reg_mr(pd, memory, sizeof memory, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
	channel = ibv_create_comp_channel(context);
	cq = ibv_create_cq(context, 4, NULL, channel, 0);
	qp = ibv_create_qp(pd, &(struct ibv_qp_init_attr){ .send_cq = cq, .recv_cq = cq,
		.cap = { 2, 2, 1, 1, 8 }, .qp_type = IBV_QPT_UC, .sq_sig_all = 1 });

	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_INIT, .port_num = 1,
		.qp_access_flags = IBV_ACCESS_REMOTE_WRITE, .path_mtu = IBV_MTU_1024,
		.dest_qp_num = qp->qp_num, .ah_attr = { .dlid = port.lid, .port_num = 1 } };
	assert(!ibv_modify_qp(qp, &attr,
		IBV_QP_STATE | IBV_QP_PORT | IBV_QP_PKEY_INDEX | IBV_QP_ACCESS_FLAGS));
	attr.qp_state = IBV_QPS_RTR;
	assert(!ibv_modify_qp(qp, &attr,
		IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN));
	attr.qp_state = IBV_QPS_RTS;
	assert(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN));
}

static void post(void)
{
	struct ibv_sge sge = { (uintptr_t)memory, 8, mr->lkey };
	struct ibv_send_wr *bad, write = { .sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE,
		.send_flags = IBV_SEND_INLINE, .wr.rdma = { (uintptr_t)&memory[1], mr->rkey } };
	struct ibv_wc wc;

	memory[0]++;
	errno = EDOM;
	assert(!ibv_post_send(qp, &write, &bad) && errno == EDOM);
	while (!ibv_poll_cq(cq, 1, &wc))
		;
	assert(wc.status == IBV_WC_SUCCESS && *(volatile uint64_t *)&memory[1] == memory[0]);
}

static void recover(int signal, siginfo_t *info, void *context)
{
	(void)context;
	assert(signal == SIGSEGV && info->si_addr == forbidden);
	faults++;
	siglongjmp(recovery, 1);
}

static void posts_and_recovers(void)
{
	struct sigaction installed;

	post();
	assert(!sigaction(SIGSEGV, NULL, &installed) && installed.sa_sigaction == recover);
	if (!sigsetjmp(recovery, 1))
		*(volatile char *)forbidden = 1;
	post();
	assert(faults == 1);
}

static void post_on_signal(int signal)
{
	(void)signal;
	post();
}

static void *post_with_all_blocked(void *unused)
{
	sigset_t all;

	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, NULL);
	post();
	return unused;
}

static void *wait_for_event(void *unused)
{
	struct ibv_cq *fired;
	void *cookie;

	ibv_get_cq_event(channel, &fired, &cookie);
	return unused;
}

int main(int count, char **arguments)
{
	const char *name = count > 1 ? arguments[1] : "";
	struct sigaction recovering = { .sa_sigaction = recover, .sa_flags = SA_SIGINFO };
	pthread_t thread;
	void *result;

	forbidden = mmap(NULL, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	if (!strcmp(name, "handler-first"))
		sigaction(SIGSEGV, &recovering, NULL);
	connect_to_itself();

	if (!strcmp(name, "handler-first")) {
		posts_and_recovers();
	} else if (!strcmp(name, "handler-later")) {
		signal(SIGSEGV, SIG_IGN);
		post();
		sigaction(SIGSEGV, &recovering, NULL);
		posts_and_recovers();
	} else if (!strcmp(name, "blocked")) {
		pthread_create(&thread, NULL, post_with_all_blocked, NULL);
		pthread_join(thread, NULL);
	} else if (!strcmp(name, "in-handler")) {
		struct sigaction posting = { .sa_handler = post_on_signal };

		sigfillset(&posting.sa_mask);
		sigaction(SIGUSR1, &posting, NULL);
		raise(SIGUSR1);
	} else if (!strcmp(name, "cancel")) {
		pthread_create(&thread, NULL, wait_for_event, NULL);
		pthread_cancel(thread);
		pthread_join(thread, &result);
		assert(result == PTHREAD_CANCELED);
		post();
	} else if (!strcmp(name, "crash")) {
		post();
		*(volatile char *)forbidden = 1;
	}
	assert(memory[1] > 0);
	return 0;
}
