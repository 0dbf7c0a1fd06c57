#include <fcntl.h>
#include <unistd.h>

#include "script.h"

static const struct {
	const char *name;
	enum ibv_qp_type type;
	/* The attributes that each step to INIT, RTR and RTS needs. */
	int steps[3];
} services[] = {
#define CONNECTED_INIT (IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS)
#define CONNECTED_RTR (IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN)
	{"RC", IBV_QPT_RC, {CONNECTED_INIT, CONNECTED_RTR | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
		IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC}},
	{"UC", IBV_QPT_UC, {CONNECTED_INIT, CONNECTED_RTR, IBV_QP_SQ_PSN}},
	{"UD", IBV_QPT_UD, {IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY, 0, IBV_QP_SQ_PSN}},
};
enum { RC, UC, UD };

static const struct ibv_qp_attr usual = {
	.path_mtu = IBV_MTU_1024, .qkey = 0x1234, .rq_psn = 0x111, .sq_psn = 0x111, .dest_qp_num = 0x333,
	.qp_access_flags = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ,
	.ah_attr = {.dlid = 1, .sl = 2, .port_num = 1}, .alt_ah_attr = {.dlid = 4, .sl = 1, .port_num = 1},
	.max_rd_atomic = 3, .max_dest_rd_atomic = 2, .min_rnr_timer = 12, .port_num = 1, .timeout = 14,
	.retry_cnt = 6, .rnr_retry = 5, .alt_port_num = 1, .alt_timeout = 10,
};

static struct ibv_qp *small_qp(int service, struct ibv_srq *srq)
{
	struct ibv_qp_init_attr init = {.send_cq = cq, .recv_cq = cq, .srq = srq, .cap = {4, 4, 1, 1, 0},
		.qp_type = services[service].type};
	struct ibv_qp *qp = ibv_create_qp(pd, &init);
	NEED(qp);
	return qp;
}

static int modify(struct ibv_qp *qp, struct ibv_qp_attr attr, int state, int mask)
{
	attr.qp_state = state;
	return ibv_modify_qp(qp, &attr, mask);
}

/* Resets the QP, then takes it to `state` by the usual way. */
static void bring(struct ibv_qp *qp, int service, struct ibv_qp_attr attr, int state)
{
	NEED(!modify(qp, attr, IBV_QPS_RESET, IBV_QP_STATE));
	for (int next = IBV_QPS_INIT; next <= state && next <= IBV_QPS_RTS; next++)
		NEED(!modify(qp, attr, next, IBV_QP_STATE | services[service].steps[next - 1]));
	if (state > IBV_QPS_RTS)
		NEED(!modify(qp, attr, state, IBV_QP_STATE));
}

static void print_capacity(const struct ibv_qp_cap *cap)
{
	FIELD(*cap, max_send_wr), FIELD(*cap, max_recv_wr), FIELD(*cap, max_send_sge);
	FIELD(*cap, max_recv_sge), FIELD(*cap, max_inline_data);
}

static void print_path(const struct ibv_ah_attr *path)
{
	FIELD(*path, dlid), FIELD(*path, sl), FIELD(*path, src_path_bits), FIELD(*path, static_rate);
	FIELD(*path, port_num), FIELD(*path, is_global), FIELD(*path, grh.flow_label);
	FIELD(*path, grh.hop_limit), FIELD(*path, grh.traffic_class), FIELD(*path, grh.dgid.raw[15]);
}

/* Ends the line with all that a query says. */
static void print_qp(struct ibv_qp *qp)
{
	struct ibv_qp_attr attr = {0};
	struct ibv_qp_init_attr init = {0};
	NEED(!ibv_query_qp(qp, &attr, (IBV_QP_DEST_QPN << 1) - 1, &init));
	printf(":");
	FIELD(attr, qp_state), FIELD(attr, cur_qp_state), FIELD(attr, path_mtu), FIELD(attr, path_mig_state);
	FIELD(attr, qkey), FIELD(attr, rq_psn), FIELD(attr, sq_psn), FIELD(attr, dest_qp_num);
	FIELD(attr, qp_access_flags), FIELD(attr, pkey_index), FIELD(attr, port_num), FIELD(attr, sq_draining);
	FIELD(attr, max_rd_atomic), FIELD(attr, max_dest_rd_atomic), FIELD(attr, min_rnr_timer);
	FIELD(attr, timeout), FIELD(attr, retry_cnt), FIELD(attr, rnr_retry), FIELD(attr, alt_port_num);
	FIELD(attr, alt_timeout), FIELD(attr, alt_ah_attr.dlid), FIELD(init, sq_sig_all);
	print_path(&attr.ah_attr), print_capacity(&init.cap), puts("");
}

void create_qps(void)
{
	const uint32_t most = limits.max_qp_wr, sges = limits.max_sge;
	const struct ibv_qp_cap sizes[] = {
		{1, 1, 1, 1, 0}, {0, 1, 1, 1, 0}, {1, 1, 0, 0, 0}, {5, 9, 3, 3, 0}, {100, 100, 2, 5, 64},
		{4, 4, 1, 1, 400}, {4, 4, 1, 1, 912}, {4, 4, 1, 1, 1000}, {4, 4, 1, 1, 1025}, {4, 4, sges, sges, 0},
		{4, 4, sges + 1, 1, 0}, {4, 4, 1, sges + 1, 0}, {4, most, 1, 1, 0}, {4, most + 1, 1, 1, 0},
		{most + 1, 4, 1, 1, 0},
	};
	EACH(service, services) EACH(i, sizes) {
		struct ibv_qp_init_attr init = {.send_cq = cq, .recv_cq = cq, .cap = sizes[i],
			.qp_type = services[service].type, .sq_sig_all = i % 2};
		printf("create %s QP %zu", services[service].name, i);
		struct ibv_qp *qp = MADE(ibv_create_qp(pd, &init));
		if (!qp)
			continue;
		printf("%s QP %zu:", services[service].name, i), print_capacity(&init.cap), puts("");
		printf("query %s QP %zu", services[service].name, i), print_qp(qp);
		NEED(!ibv_destroy_qp(qp));
	}
	const int types[] = {0, 1, 5, IBV_QPT_RAW_PACKET, 77, IBV_QPT_DRIVER};
	EACH(i, types) {
		struct ibv_qp_init_attr init = {.send_cq = cq, .recv_cq = cq, .cap = sizes[0], .qp_type = types[i]};
		printf("create a QP of type %d", types[i]);
		struct ibv_qp *qp = MADE(ibv_create_qp(pd, &init));
		NEED(!qp || !ibv_destroy_qp(qp));
	}
	const uint32_t flags[] = {IBV_QP_CREATE_BLOCK_SELF_MCAST_LB, IBV_QP_CREATE_SCATTER_FCS, 1 << 20};
	EACH(service, services) EACH(i, flags) {
		struct ibv_qp_init_attr_ex init = {.send_cq = cq, .recv_cq = cq, .cap = sizes[0], .pd = pd,
			.qp_type = services[service].type, .create_flags = flags[i],
			.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_CREATE_FLAGS};
		printf("create a %s QP with flags %#x", services[service].name, flags[i]);
		struct ibv_qp *qp = MADE(ibv_create_qp_ex(context, &init));
		NEED(!qp || !ibv_destroy_qp(qp));
	}

	struct ibv_srq *srq = ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = {4, 1, 0}});
	NEED(srq);
	struct ibv_qp *qp = small_qp(RC, srq);
	printf("query a QP on an SRQ"), print_qp(qp);
	printf("destroy an SRQ that has a QP"), NEED(!DONE(ibv_destroy_srq(srq)));
	printf("destroy a CQ that has a QP"), NEED(!DONE(ibv_destroy_cq(cq)));
	printf("free a PD that has a QP"), NEED(!DONE(ibv_dealloc_pd(pd)));
	bring(qp, RC, usual, IBV_QPS_ERR);
	print_event();
	NEED(!ibv_destroy_qp(qp) && !ibv_destroy_srq(srq));
}

/* Every pair of states, then each allowed transition with each attribute added or left out. */
static void try_transitions(struct ibv_qp *qp, int service)
{
	const int states[] = {IBV_QPS_RESET, IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS, IBV_QPS_SQD, IBV_QPS_ERR};
	const char *name = services[service].name;
	EACH(i, states) {
		const int from = states[i];
		bring(qp, service, usual, from);
		printf("query %s in state %d", name, from), print_qp(qp);
		for (int to = IBV_QPS_RESET; to <= IBV_QPS_UNKNOWN; to++) {
			const int onwards = to == from + 1 && to <= IBV_QPS_RTS;
			const int mask = IBV_QP_STATE | (onwards ? services[service].steps[from] : 0);
			printf("%s from state %d to %d", name, from, to);
			if (!DONE(modify(qp, usual, to, mask)))
				continue;
			bring(qp, service, usual, from);
			if (to == IBV_QPS_RESET || to == IBV_QPS_ERR)
				continue;
			struct ibv_qp_attr attr = usual;
			attr.cur_qp_state = from;
			printf("%s from state %d to %d, flipping each attribute:", name, from, to);
			for (int bit = 1; bit <= IBV_QP_DEST_QPN << 1; bit <<= 1) {
				const int error = modify(qp, attr, to, mask ^ bit);
				printf(" %#x=%d", bit, error);
				if (!error && to != from)
					bring(qp, service, usual, from);
			}
			puts("");
			bring(qp, service, usual, from);
		}
	}
}

/* One step of an RC QP, with one attribute changed. */
#define TRY(state, extra, change)                                                            \
	do {                                                                                 \
		struct ibv_qp_attr attr = usual;                                             \
		attr.change;                                                                 \
		bring(qp, RC, usual, state - 1);                                             \
		printf("step with " #change);                                                \
		if (DONE(modify(qp, attr, state, IBV_QP_STATE | services[RC].steps[state - 1] | (extra)))) \
			printf("query after " #change), print_qp(qp);                        \
	} while (0)

static void try_values(struct ibv_qp *qp)
{
	const struct ibv_ah_attr global = {.dlid = 3, .port_num = 1, .is_global = 1,
		.grh = {.dgid.raw[15] = 9, .flow_label = 0x12345, .hop_limit = 7, .traffic_class = 0x21}};
	struct ibv_ah_attr unset_gid = global, distant_gid = global;
	unset_gid.grh.sgid_index = 1;
	distant_gid.grh.sgid_index = 200;

	TRY(IBV_QPS_INIT, 0, port_num = 0);
	TRY(IBV_QPS_INIT, 0, port_num = 2);
	TRY(IBV_QPS_INIT, 0, port_num = 3);
	TRY(IBV_QPS_INIT, 0, pkey_index = 1);
	TRY(IBV_QPS_INIT, 0, pkey_index = limits.max_pkeys);
	TRY(IBV_QPS_INIT, 0, qp_access_flags = ~0u);
	TRY(IBV_QPS_RTR, 0, path_mtu = 0);
	TRY(IBV_QPS_RTR, 0, path_mtu = IBV_MTU_256);
	TRY(IBV_QPS_RTR, 0, path_mtu = IBV_MTU_4096);
	TRY(IBV_QPS_RTR, 0, path_mtu = 6);
	TRY(IBV_QPS_RTR, 0, rq_psn = 0x1000005);
	TRY(IBV_QPS_RTR, 0, dest_qp_num = 0x1000005);
	TRY(IBV_QPS_RTR, 0, max_dest_rd_atomic = 0);
	TRY(IBV_QPS_RTR, 0, max_dest_rd_atomic = limits.max_qp_rd_atom);
	TRY(IBV_QPS_RTR, 0, max_dest_rd_atomic = limits.max_qp_rd_atom + 1);
	TRY(IBV_QPS_RTR, 0, min_rnr_timer = 33);
	TRY(IBV_QPS_RTR, 0, ah_attr.port_num = 0);
	TRY(IBV_QPS_RTR, 0, ah_attr.port_num = 2);
	TRY(IBV_QPS_RTR, 0, ah_attr.port_num = 3);
	TRY(IBV_QPS_RTR, 0, ah_attr.dlid = 0);
	TRY(IBV_QPS_RTR, 0, ah_attr.sl = 17);
	TRY(IBV_QPS_RTR, 0, ah_attr.src_path_bits = 0x85);
	TRY(IBV_QPS_RTR, 0, ah_attr.static_rate = IBV_RATE_2_5_GBPS);
	TRY(IBV_QPS_RTR, 0, ah_attr.static_rate = IBV_RATE_40_GBPS);
	TRY(IBV_QPS_RTR, 0, ah_attr = global);
	TRY(IBV_QPS_RTR, 0, ah_attr = unset_gid);
	TRY(IBV_QPS_RTR, 0, ah_attr = distant_gid);
	TRY(IBV_QPS_RTR, IBV_QP_ALT_PATH, alt_timeout = 11);
	TRY(IBV_QPS_RTR, IBV_QP_ALT_PATH, alt_port_num = 2);
	TRY(IBV_QPS_RTR, IBV_QP_ALT_PATH, alt_port_num = 3);
	TRY(IBV_QPS_RTR, IBV_QP_ALT_PATH, alt_pkey_index = limits.max_pkeys);
	TRY(IBV_QPS_RTS, 0, sq_psn = 0x1000005);
	TRY(IBV_QPS_RTS, 0, timeout = 33);
	TRY(IBV_QPS_RTS, 0, retry_cnt = 9);
	TRY(IBV_QPS_RTS, 0, rnr_retry = 9);
	TRY(IBV_QPS_RTS, 0, max_rd_atomic = 0);
	TRY(IBV_QPS_RTS, 0, max_rd_atomic = limits.max_qp_init_rd_atom);
	TRY(IBV_QPS_RTS, 0, max_rd_atomic = limits.max_qp_init_rd_atom + 1);
	TRY(IBV_QPS_RTS, IBV_QP_PATH_MIG_STATE, path_mig_state = IBV_MIG_REARM);
	TRY(IBV_QPS_RTS, IBV_QP_CUR_STATE, cur_qp_state = IBV_QPS_INIT);
	TRY(IBV_QPS_RTS, IBV_QP_CUR_STATE, cur_qp_state = 9);
}

void modify_qps(void)
{
	EACH(service, services) {
		struct ibv_qp *qp = small_qp(service, NULL);
		try_transitions(qp, service);
		if (service == RC)
			try_values(qp);
		bring(qp, service, usual, IBV_QPS_RTS);
		struct ibv_qp_attr notify = {.en_sqd_async_notify = 1};
		NEED(!modify(qp, notify, IBV_QPS_SQD, IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY));
		print_event();
		NEED(!ibv_destroy_qp(qp));
	}
}

static struct ibv_wc next_completion(void)
{
	struct ibv_wc completion;
	alarm(120);
	while (!ibv_poll_cq(cq, 1, &completion))
		usleep(1000);
	alarm(0);
	return completion;
}

/* A datagram to the group, then one to the QP itself: the first to arrive shows who is a member. */
static void send_to_group(const char *when, struct ibv_qp *qp, const union ibv_gid *group)
{
	static char buffer[64];
	struct ibv_mr *mr = ibv_reg_mr(pd, buffer, sizeof buffer, IBV_ACCESS_LOCAL_WRITE);
	struct ibv_qp *sender = small_qp(UD, NULL);
	struct ibv_ah_attr to_group = {.dlid = 0xc001, .port_num = 1, .is_global = 1, .grh.dgid = *group};
	struct ibv_ah *handles[] = {ibv_create_ah(pd, &to_group), ibv_create_ah(pd, (void *)&usual.ah_attr)};
	NEED(mr && handles[0] && handles[1]);
	bring(sender, UD, usual, IBV_QPS_RTS);
	struct ibv_sge sge = {(uintptr_t)buffer, sizeof buffer, mr->lkey};
	struct ibv_recv_wr *bad_receive, receive = {.sg_list = &sge, .num_sge = 1};
	NEED(!ibv_post_recv(qp, &receive, &bad_receive));
	EACH(i, handles) {
		struct ibv_send_wr *bad, request = {.opcode = IBV_WR_SEND_WITH_IMM, .imm_data = i,
			.wr.ud = {handles[i], i ? qp->qp_num : 0xffffff, usual.qkey}};
		NEED(!ibv_post_send(sender, &request, &bad));
	}
	const struct ibv_wc arrival = next_completion();
	printf("%s: status=%d, from the %s\n", when, arrival.status, arrival.imm_data ? "sender" : "group");
	NEED(!ibv_destroy_qp(sender) && !ibv_destroy_ah(handles[0]) && !ibv_destroy_ah(handles[1]));
	NEED(!ibv_dereg_mr(mr));
}

void join_groups(void)
{
	const union ibv_gid group = {.raw = {0xff, 0x12, [15] = 1}}, unicast = {.raw = {0xfe, 0x80, [15] = 1}};
	struct ibv_qp *connected = small_qp(RC, NULL), *qp = small_qp(UD, NULL);
	printf("join with an RC QP"), NEED(!DONE(ibv_attach_mcast(connected, &group, 0xc001)));
	printf("join a unicast GID"), NEED(!DONE(ibv_attach_mcast(qp, &unicast, 0xc001)));
	printf("leave before joining"), DONE(ibv_detach_mcast(qp, &group, 0xc001));
	printf("join in RESET"), DONE(ibv_attach_mcast(qp, &group, 0xc001));
	printf("leave in RESET"), DONE(ibv_detach_mcast(qp, &group, 0xc001));
	bring(qp, UD, usual, IBV_QPS_RTS);
	printf("join a unicast LID"), NEED(!DONE(ibv_attach_mcast(qp, &group, 3)));
	printf("join the permissive LID"), NEED(!DONE(ibv_attach_mcast(qp, &group, 0xffff)));
	printf("join"), DONE(ibv_attach_mcast(qp, &group, 0xc001));
	printf("join again"), DONE(ibv_attach_mcast(qp, &group, 0xc001));
	send_to_group("a member", qp, &group);
	bring(qp, UD, usual, IBV_QPS_RTS);
	send_to_group("a member that was reset", qp, &group);
	printf("destroy a member"), NEED(!DONE(ibv_destroy_qp(qp)));
	printf("leave by another LID"), DONE(ibv_detach_mcast(qp, &group, 0xc002));
	printf("leave"), DONE(ibv_detach_mcast(qp, &group, 0xc001));
	send_to_group("a former member", qp, &group);
	printf("leave again"), DONE(ibv_detach_mcast(qp, &group, 0xc001));
	NEED(!ibv_destroy_qp(qp) && !ibv_destroy_qp(connected));
}

static struct ibv_xrcd *open_domain(const char *how, int file, int flags)
{
	struct ibv_xrcd_init_attr attr = {IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, file, flags};
	printf("open an XRC domain %s", how);
	return MADE(ibv_open_xrcd(context, &attr));
}

static struct ibv_qp *open_target(const char *which, struct ibv_xrcd *domain, uint32_t number)
{
	struct ibv_qp_open_attr attr = {.qp_num = number, .xrcd = domain, .qp_type = IBV_QPT_XRC_RECV,
		.comp_mask = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE};
	printf("open %s", which);
	return MADE(ibv_open_qp(context, &attr));
}

void share_xrc(void)
{
	const int file = open("/dev/null", O_RDONLY);
	NEED(file >= 0 && !open_domain("that nobody made", file, 0) && !open_domain("on no file", 999, O_CREAT));
	struct ibv_xrcd *domain = open_domain("anew", file, O_CREAT | O_EXCL);
	if (!domain)
		return;
	NEED(!open_domain("anew, twice", file, O_CREAT | O_EXCL));
	struct ibv_xrcd *same = open_domain("again", file, 0), *other = open_domain("for itself", -1, O_CREAT);
	NEED(same && other);

	struct ibv_srq_init_attr_ex shared = {.attr = {5, 2, 0}, .srq_type = IBV_SRQT_XRC, .pd = pd, .xrcd = domain,
		.cq = cq, .comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ};
	struct ibv_srq *srq = ibv_create_srq_ex(context, &shared);
	NEED(srq);
	printf("an XRC SRQ:"), FIELD(shared.attr, max_wr), FIELD(shared.attr, max_sge), puts("");
	printf("close a domain that has an SRQ"), NEED(!DONE(ibv_close_xrcd(domain)));
	printf("destroy a CQ that has an XRC SRQ"), NEED(!DONE(ibv_destroy_cq(cq)));

	struct ibv_qp_init_attr_ex init = {.qp_type = IBV_QPT_XRC_RECV, .comp_mask = IBV_QP_INIT_ATTR_XRCD, .xrcd = domain};
	struct ibv_qp *target = ibv_create_qp_ex(context, &init);
	NEED(target);
	printf("an XRC target: bit 23 is %u\n", target->qp_num >> 23);
	NEED(!open_target("a target of another domain", other, target->qp_num));
	NEED(!open_target("an unknown target", same, target->qp_num + 1));
	struct ibv_qp *opened = open_target("a target", same, target->qp_num);
	NEED(opened);
	bring(opened, RC, usual, IBV_QPS_RTR);
	printf("destroy a target that is open elsewhere"), DONE(ibv_destroy_qp(target));
	printf("query a target"), print_qp(opened);
	printf("take a target to RTS");
	DONE(modify(opened, usual, IBV_QPS_RTS, IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_SQ_PSN));

	init = (struct ibv_qp_init_attr_ex){.qp_type = IBV_QPT_XRC_SEND, .comp_mask = IBV_QP_INIT_ATTR_PD, .pd = pd,
		.send_cq = cq, .cap = {5, 5, 2, 2, 0}};
	struct ibv_qp *sender = ibv_create_qp_ex(context, &init);
	NEED(sender);
	bring(sender, UC, usual, IBV_QPS_RTR);
	printf("query an XRC sender"), print_qp(sender);
	NEED(!ibv_destroy_qp(sender) && !ibv_destroy_qp(opened) && !ibv_destroy_srq(srq));
	NEED(!ibv_close_xrcd(other) && !ibv_close_xrcd(same) && !ibv_close_xrcd(domain));
	NEED(!open_domain("that all have closed", file, 0) && !close(file));
}

/* Requests whose outcome depends on what the kernel has told the card about keys and QPs. */
void fail_requests(void)
{
	static uint64_t words[1024] __attribute__((aligned(4096)));
	const int all = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
	const struct {
		const char *name;
		enum ibv_wr_opcode opcode;
		int region_rights, depth;
		uint64_t offset;
		int refused;
	} cases[] = {
		{"a write to the last word", IBV_WR_RDMA_WRITE, all, 1, sizeof words - 16, 0},
		{"a write past the end", IBV_WR_RDMA_WRITE, all, 1, sizeof words - 15, 1},
		{"a write to a read-only region", IBV_WR_RDMA_WRITE, IBV_ACCESS_REMOTE_READ, 1, 0, 1},
		{"a read", IBV_WR_RDMA_READ, IBV_ACCESS_REMOTE_READ, 1, 4088, 0},
		{"a read with no responder resources", IBV_WR_RDMA_READ, all, 0, 0, 1},
	};
	/* Where the card can, the local region gets its place by reregistration. */
	struct ibv_mr *local = ibv_reg_mr(pd, words + 600, 8, 0);
	NEED(local);
	printf("move the local region");
	if (!DONE(ibv_rereg_mr(local, IBV_REREG_MR_CHANGE_TRANSLATION | IBV_REREG_MR_CHANGE_ACCESS, NULL,
			       words, 8, IBV_ACCESS_LOCAL_WRITE)))
		NEED(!ibv_dereg_mr(local) && (local = ibv_reg_mr(pd, words, 8, IBV_ACCESS_LOCAL_WRITE)));
	EACH(i, cases) {
		/* Peers know the region by an address that is not the process's. Only high bits differ:
		 * mlx4_ib merges adjacent pages by the process's address, and the card goes by the other. */
		const uint64_t iova = (uintptr_t)(words + 1) + (1ULL << 48);
		struct ibv_mr *remote = ibv_reg_mr_iova2(pd, words + 1, sizeof words - 8, iova, cases[i].region_rights);
		NEED(remote);
		struct ibv_qp *sender = small_qp(RC, NULL), *receiver = small_qp(RC, NULL);
		struct ibv_qp_attr attr = usual;
		attr.max_dest_rd_atomic = cases[i].depth;
		attr.dest_qp_num = receiver->qp_num, bring(sender, RC, attr, IBV_QPS_RTS);
		attr.dest_qp_num = sender->qp_num, bring(receiver, RC, attr, IBV_QPS_RTS);
		EACH(word, words)
			words[word] = word + 1;

		struct ibv_sge sge = {(uintptr_t)words, 8, local->lkey};
		struct ibv_send_wr *bad, request = {.sg_list = &sge, .num_sge = 1, .opcode = cases[i].opcode,
			.send_flags = IBV_SEND_SIGNALED, .wr.rdma = {iova + cases[i].offset, remote->rkey}};
		NEED(!ibv_post_send(sender, &request, &bad));
		const struct ibv_wc completion = next_completion();
		printf("%s: status=%d first=%d last=%d\n", cases[i].name, completion.status, (int)words[0], (int)words[1023]);
		if (cases[i].refused)
			print_event();
		printf("the sender of %s", cases[i].name), DONE(modify(sender, usual, IBV_QPS_RTS, IBV_QP_STATE));
		NEED(!ibv_destroy_qp(sender) && !ibv_destroy_qp(receiver) && !ibv_dereg_mr(remote));
	}
	NEED(!ibv_dereg_mr(local));
}
