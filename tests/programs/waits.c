/*
 * Waits for a completion in the way that its first argument names, and sleeps by its second.
 * Ends once something is on standard error, or after the seconds in its third argument, and prints
 * how long it waited.
 */
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/select.h>
#include <sys/stat.h>
#include <sys/time.h>
#include <unistd.h>

#define MUST(condition) do { if (!(condition)) { perror(#condition); exit(2); } } while (0)

static const char *scenario, *sleep_by;
static struct ibv_mr *mr;
static char buffer[64];
static int tenths, most_tenths;

static int is(const char *name) { return !strcmp(scenario, name); }

static void tick(int signal)
{
	struct stat errors;
	(void)signal;
	if (++tenths < most_tenths && !fstat(STDERR_FILENO, &errors) && !errors.st_size)
		return;
	char text[] = { '0' + tenths / 100 % 10, '0' + tenths / 10 % 10, '.', '0' + tenths % 10 };
	_exit(write(STDOUT_FILENO, text, sizeof text) < 0);
}

static void connect_to(struct ibv_qp *qp, struct ibv_qp *peer)
{
	struct ibv_port_attr port;
	MUST(!ibv_query_port(qp->context, 1, &port));
	struct ibv_qp_attr attr = {
		.qp_state = IBV_QPS_INIT, .port_num = 1, .qp_access_flags = IBV_ACCESS_REMOTE_WRITE,
		.path_mtu = IBV_MTU_1024, .dest_qp_num = peer->qp_num, .timeout = 14,
		.ah_attr = { .dlid = port.lid, .port_num = 1 },
	};
	MUST(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT |
					       IBV_QP_ACCESS_FLAGS));
	attr.qp_state = IBV_QPS_RTR;
	MUST(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
			    IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
	attr.qp_state = IBV_QPS_RTS;
	MUST(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
			    IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC));
}

static void post(struct ibv_qp *qp, enum ibv_wr_opcode opcode, unsigned flags)
{
	struct ibv_sge sge = { (uintptr_t)buffer, 8, mr->lkey };
	struct ibv_send_wr *bad, wr = {
		.wr_id = 0x77, .sg_list = &sge, .num_sge = 1, .opcode = opcode, .send_flags = flags,
		.wr.rdma = { (uintptr_t)buffer + 32, mr->rkey },
	};
	MUST(!ibv_post_send(qp, &wr, &bad));
}

static void post_receive(struct ibv_qp *qp)
{
	struct ibv_sge sge = { (uintptr_t)buffer + 16, 8, mr->lkey };
	struct ibv_recv_wr *bad, wr = { .sg_list = &sge, .num_sge = 1 };
	MUST(!ibv_post_recv(qp, &wr, &bad));
}

static void take_event(struct ibv_comp_channel *channel)
{
	struct ibv_cq *cq;
	void *context;
	MUST(!ibv_get_cq_event(channel, &cq, &context));
	if (!is("unacknowledged"))
		ibv_ack_cq_events(cq, 1);
}

static void wait_for(struct ibv_cq *cq)
{
	int fd = cq->channel->fd, set = epoll_create1(0);
	struct epoll_event event = { .events = EPOLLIN };
	struct ibv_wc wc;
	MUST(!epoll_ctl(set, EPOLL_CTL_ADD, fd, &event));
	for (int ready = 0; ready <= 0;) {
		fd_set fds;
		FD_ZERO(&fds);
		FD_SET(fd, &fds);
		if (!strcmp(sleep_by, "poll"))
			ready = poll(&(struct pollfd){ .fd = fd, .events = POLLIN }, 1, 50);
		else if (!strcmp(sleep_by, "select"))
			ready = select(fd + 1, &fds, NULL, NULL, NULL);
		else if (!strcmp(sleep_by, "epoll"))
			ready = epoll_wait(set, &event, 1, -1);
		else if (!strcmp(sleep_by, "poll_cq"))
			usleep(10000), ready = ibv_poll_cq(cq, 1, &wc);
		else
			take_event(cq->channel), ready = 1;
	}
}

int main(int count, char **arguments)
{
	MUST(count == 4);
	scenario = arguments[1], sleep_by = arguments[2], most_tenths = 10 * atoi(arguments[3]);
	struct ibv_device **devices = ibv_get_device_list(NULL);
	MUST(devices && devices[0]);
	struct ibv_context *context = ibv_open_device(devices[0]);
	MUST(context);
	struct ibv_pd *pd = ibv_alloc_pd(context);
	struct ibv_comp_channel *channel = ibv_create_comp_channel(context);
	struct ibv_cq *cq = ibv_create_cq(context, 16, NULL, channel, 0);
	struct ibv_cq *far_cq = ibv_create_cq(context, 16, NULL, NULL, 0);
	MUST(pd && channel && cq && far_cq);
	mr = ibv_reg_mr(pd, buffer, sizeof buffer, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
	struct ibv_qp_init_attr init = {
		.send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC, .cap = { 4, 4, 1, 1, 0 },
	};
	struct ibv_qp *qp = ibv_create_qp(pd, &init);
	init.send_cq = init.recv_cq = far_cq;
	struct ibv_qp *peer = ibv_create_qp(pd, &init);
	MUST(mr && qp && peer);
	connect_to(qp, peer);
	connect_to(peer, qp);
	post_receive(peer);

	if (!is("never-armed"))
		MUST(!ibv_req_notify_cq(cq, is("solicited-only")));
	if (is("never-armed") || is("solicited-only")) {
		post(qp, IBV_WR_SEND, IBV_SEND_SIGNALED);
	} else if (is("not-rearmed") || is("unacknowledged")) {
		post(qp, IBV_WR_SEND, IBV_SEND_SIGNALED);
		take_event(channel);
		post(qp, IBV_WR_RDMA_WRITE, IBV_SEND_SIGNALED);
	} else if (is("not-drained")) {
		struct ibv_wc wc;
		post(qp, IBV_WR_RDMA_WRITE, IBV_SEND_SIGNALED);
		post(qp, IBV_WR_RDMA_WRITE, IBV_SEND_SIGNALED);
		take_event(channel);
		MUST(ibv_poll_cq(cq, 1, &wc) == 1 && !ibv_req_notify_cq(cq, 0));
	} else if (is("unsignalled")) {
		struct ibv_wc wc;
		post(qp, IBV_WR_SEND, 0);
		while (!ibv_poll_cq(far_cq, 1, &wc))
			usleep(1000);
	} else if (is("write-for-send") || is("slow-reply")) {
		post_receive(qp);
		post(qp, IBV_WR_RDMA_WRITE, 0);
		post(qp, is("slow-reply") ? IBV_WR_SEND : IBV_WR_RDMA_WRITE, 0);
	} else if (is("idle-server")) {
		post_receive(qp);
	} else {
		MUST(is("nothing-posted"));
	}

	struct sigaction action = { .sa_handler = tick, .sa_flags = SA_RESTART };
	struct timeval tenth = { .tv_usec = 100000 };
	MUST(!sigaction(SIGALRM, &action, NULL));
	MUST(!setitimer(ITIMER_REAL, &(struct itimerval){ tenth, tenth }, NULL));
	if (is("unacknowledged"))
		MUST(!ibv_destroy_qp(qp) && !ibv_destroy_cq(cq));
	else
		wait_for(cq);
	/* A card raises an event for a completion that came after the last one, but only once. */
	if (is("not-drained")) {
		MUST(!ibv_req_notify_cq(cq, 0));
		wait_for(cq);
	}
	fputs("the wait ended\n", stdout);
	return 1;
}
