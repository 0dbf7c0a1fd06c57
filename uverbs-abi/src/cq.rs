//! Completion queues and channels.

structs! {
    /// One record read from a completion channel: the CQ's user handle.
    #[repr(align(8))]
    CompEventDesc = "ib_uverbs_comp_event_desc" {
        cq_handle: u64,
    }

    /// Opens a completion channel.
    #[repr(align(8))]
    CreateCompChannel = "ib_uverbs_create_comp_channel" {
        response: u64,
    }

    /// The reply to [`CreateCompChannel`].
    CreateCompChannelResp = "ib_uverbs_create_comp_channel_resp" {
        fd: u32,
    }

    /// Creates a completion queue; `comp_channel` is -1 for none.
    #[repr(align(8))]
    CreateCq = "ib_uverbs_create_cq" {
        response: u64,
        user_handle: u64,
        cqe: u32,
        comp_vector: u32,
        comp_channel: i32,
        reserved: u32,
    }

    /// The reply to [`CreateCq`].
    #[repr(align(8))]
    CreateCqResp = "ib_uverbs_create_cq_resp" {
        cq_handle: u32,
        cqe: u32,
    }

    /// Creates a completion queue with [`cq_flags`](crate::cq_flags).
    #[repr(align(8))]
    ExCreateCq = "ib_uverbs_ex_create_cq" {
        user_handle: u64,
        cqe: u32,
        comp_vector: u32,
        comp_channel: i32,
        comp_mask: u32,
        flags: u32,
        reserved: u32,
    }

    /// The reply to [`ExCreateCq`].
    #[repr(align(8))]
    ExCreateCqResp = "ib_uverbs_ex_create_cq_resp" {
        base: CreateCqResp,
        comp_mask: u32,
        response_length: u32,
    }

    /// Moves a completion queue to a ring of another size.
    #[repr(align(8))]
    ResizeCq = "ib_uverbs_resize_cq" {
        response: u64,
        cq_handle: u32,
        cqe: u32,
    }

    /// The reply to [`ResizeCq`].
    #[repr(align(8))]
    ResizeCqResp = "ib_uverbs_resize_cq_resp" {
        cqe: u32,
        reserved: u32,
    }

    /// Arms a completion queue through the kernel.
    ReqNotifyCq = "ib_uverbs_req_notify_cq" {
        cq_handle: u32,
        solicited_only: u32,
    }

    /// How many completions, or microseconds, may pass before an event.
    CqModeration = "ib_uverbs_cq_moderation" {
        cq_count: u16,
        cq_period: u16,
    }

    /// Sets a completion queue's moderation.
    ExModifyCq = "ib_uverbs_ex_modify_cq" {
        cq_handle: u32,
        attr_mask: u32,
        attr: CqModeration,
        reserved: u32,
    }

    /// Destroys a completion queue.
    #[repr(align(8))]
    DestroyCq = "ib_uverbs_destroy_cq" {
        response: u64,
        cq_handle: u32,
        reserved: u32,
    }

    /// The reply to [`DestroyCq`].
    DestroyCqResp = "ib_uverbs_destroy_cq_resp" {
        comp_events_reported: u32,
        async_events_reported: u32,
    }
}

commands! {
    CreateCompChannel: opcode::CREATE_COMP_CHANNEL => CreateCompChannelResp,
    CreateCq: opcode::CREATE_CQ => CreateCqResp,
    ExCreateCq: ex_opcode::CREATE_CQ => ExCreateCqResp,
    ResizeCq: opcode::RESIZE_CQ => ResizeCqResp,
    ReqNotifyCq: opcode::REQ_NOTIFY_CQ => (),
    ExModifyCq: ex_opcode::MODIFY_CQ => (),
    DestroyCq: opcode::DESTROY_CQ => DestroyCqResp,
}
