//! The order of `struct verbs_context_ops` in each release of libibverbs.
//!
//! Its members are sorted by name, so a release's set of names gives the order. The set changed in
//! releases 31, 35, 36 and 62 with no new ABI number, which therefore only narrows the choice.

use std::array;

use gilboa_ibverbs::verbs_context;

/// A member's name, and the function to put there.
pub(crate) type Operation = (&'static str, *const ());

/// Longer than any release's table.
pub(super) type Table = [usize; 192];

/// The numbers in `verbs_register_driver_NN` whose signatures have been reviewed.
pub(super) const PRIVATE_ABIS: [u32; 7] = [25, 33, 34, 57, 59, 64, 65];

/// From release 28 on: the ABI numbers that a table went by, and how it differs from the last.
const HISTORY: [(&[u32], &str); 10] = [
    (
        &[25],
        "advise_mr alloc_dm alloc_mw alloc_null_mr alloc_parent_domain alloc_pd alloc_td \
         async_event attach_counters_point_flow attach_mcast bind_mw close_xrcd cq_event \
         create_ah create_counters create_cq create_cq_ex create_flow create_flow_action_esp \
         create_qp create_qp_ex create_rwq_ind_table create_srq create_srq_ex create_wq \
         dealloc_mw dealloc_pd dealloc_td dereg_mr destroy_ah destroy_counters destroy_cq \
         destroy_flow destroy_flow_action destroy_qp destroy_rwq_ind_table destroy_srq \
         destroy_wq detach_mcast free_context free_dm get_srq_num modify_cq \
         modify_flow_action_esp modify_qp modify_qp_rate_limit modify_srq modify_wq open_qp \
         open_xrcd poll_cq post_recv post_send post_srq_ops post_srq_recv query_device \
         query_device_ex query_port query_qp query_rt_values query_srq read_counters reg_dm_mr \
         reg_mr req_notify_cq rereg_mr resize_cq",
    ),
    (&[25], "import_mr import_pd query_ece set_ece unimport_mr unimport_pd"), // 31
    (&[33], "-query_device"),                                                 // 33
    (&[34], "reg_dmabuf_mr"),                                                 // 34
    (&[34], "import_dm unimport_dm"),                                         // 35
    (&[34, 57], "query_qp_data_in_order"),                                    // 36
    (&[59], "alloc_dmah dealloc_dmah reg_mr_ex"),                             // 59
    (&[59], "dm_export_dmabuf_fd query_port_speed"),                          // 62
    (&[64], "alloc_buf free_buf"),                                            // 64
    (
        &[65],
        "create_comp_cntr destroy_comp_cntr inc_comp_cntr inc_err_comp_cntr qp_attach_comp_cntr \
         query_comp_cntr_caps read_comp_cntr read_err_comp_cntr set_comp_cntr set_err_comp_cntr",
    ),
];

/// The members of one release's table, in order.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Slots(Vec<&'static str>);

impl Slots {
    fn known() -> impl Iterator<Item = (&'static [u32], Slots)> {
        HISTORY.into_iter().scan(Vec::new(), |names, (abis, changes)| {
            for change in changes.split_whitespace() {
                match change.strip_prefix('-') {
                    Some(dropped) => names.retain(|name| *name != dropped),
                    None => names.push(change),
                }
            }
            names.sort_unstable();
            Some((abis, Slots(names.clone())))
        })
    }

    /// A table whose every entry is its own position plus one.
    pub(super) fn markers() -> Table {
        array::from_fn(|position| position + 1)
    }

    /// The known order that explains where the [markers](Self::markers) landed in a context.
    ///
    /// The few members that have no public slot lie between members that have one.
    pub(super) fn recognise(private_abi: u32, probed: &verbs_context) -> Option<Slots> {
        macro_rules! landed {
            ($owner:expr; $($member:ident)*) => {
                [$((stringify!($member), $owner.$member.map(|marker| marker as usize)),)*].to_vec()
            };
        }
        let classic = landed!(probed.context.ops;
            alloc_mw bind_mw dealloc_mw poll_cq req_notify_cq post_srq_recv post_send post_recv
            _compat_alloc_pd _compat_dealloc_pd _compat_reg_mr _compat_rereg_mr _compat_dereg_mr
            _compat_create_cq _compat_cq_event _compat_resize_cq _compat_destroy_cq
            _compat_create_srq _compat_modify_srq _compat_query_srq _compat_destroy_srq
            _compat_create_qp _compat_query_qp _compat_modify_qp _compat_destroy_qp
            _compat_create_ah _compat_destroy_ah _compat_attach_mcast _compat_detach_mcast
            _compat_async_event);
        let extended = landed!(probed;
            alloc_parent_domain alloc_td dealloc_td modify_cq create_rwq_ind_table
            destroy_rwq_ind_table create_wq modify_wq destroy_wq query_rt_values query_device_ex
            ibv_create_flow ibv_destroy_flow open_qp create_qp_ex get_srq_num create_srq_ex
            open_xrcd close_xrcd free_dm);
        let explains = |slots: &Slots| {
            classic.iter().chain(&extended).all(|(member, marker)| {
                let name = member.trim_start_matches("_compat_").trim_start_matches("ibv_");
                slots.position(name).map(|position| position + 1) == *marker
            })
        };
        let mut candidates = Self::known().filter(|(abis, _)| abis.contains(&private_abi));
        candidates.find(|(_, slots)| explains(slots)).map(|(_, slots)| slots)
    }

    pub(super) fn position(&self, name: &str) -> Option<usize> {
        self.0.binary_search(&name).ok()
    }

    /// Of two operations with one name, the later wins.
    pub(super) fn table(&self, operations: &[Operation]) -> Table {
        let mut table = [0; _];
        for (name, function) in operations {
            if let Some(position) = self.position(name) {
                table[position] = function.expose_provenance();
            }
        }
        table
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Read from `driver.h` of releases 28, 31, 33, 34, 35, 36, 59, 62, 64 and 65.
    #[test]
    fn the_orders_are_those_of_the_releases() {
        let landmarks = ["create_cq", "free_context", "post_send", "query_port", "reg_mr"];
        let found: Vec<_> = Slots::known()
            .map(|(_, slots)| (slots.0.len(), landmarks.map(|name| slots.position(name).unwrap())))
            .collect();
        let expected = [
            (67, [15, 39, 52, 57, 63]),
            (73, [15, 39, 54, 60, 66]),
            (72, [15, 39, 54, 59, 65]),
            (73, [15, 39, 54, 59, 66]),
            (75, [15, 39, 55, 60, 67]),
            (76, [15, 39, 55, 60, 68]),
            (79, [16, 41, 57, 62, 70]),
            (81, [16, 42, 58, 63, 72]),
            (83, [17, 44, 60, 65, 74]),
            (93, [18, 46, 64, 71, 82]),
        ];
        assert_eq!(found, expected);
    }
}
