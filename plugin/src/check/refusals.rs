//! Reports control calls that failed, and adds what only the checker knows to their causes.

use std::net::Ipv6Addr;

use libc::{c_int, c_void};

use super::model::{Address, model};
use super::report::{self, Advice, Diagnosis, Doubt};
use super::{is_checking, is_on, names};
use crate::boundary::Refusal;

/// A control call in progress.
pub(crate) struct ControlCall(&'static str);

impl ControlCall {
    pub(crate) fn begin(verb: &'static str) -> Self {
        if is_on() {
            model().control_calls += 1;
        }
        Self(verb)
    }

    pub(crate) fn end(self, refusal: Option<&Refusal>) {
        let verb = self.0;
        // A failed query is an answer: programs count ports that way.
        if !is_checking() || verb.starts_with("ibv_query") {
            return;
        }
        let Some(Refusal { errno, cause, fix }) = refusal else {
            if ["ibv_create", "ibv_alloc", "ibv_reg", "ibv_open"]
                .iter()
                .any(|it| verb.starts_with(it))
            {
                report::withdraw(Doubt::FeatureProbe);
            }
            return;
        };
        let fix = if fix.is_empty() { usual_fix(verb, *errno) } else { fix };
        let what = format!("{verb} failed with {}", names::errno(*errno));
        let diagnosis = Diagnosis::new(what, (cause.to_string(), fix));
        match *errno {
            libc::EOPNOTSUPP => diagnosis.hold(Doubt::FeatureProbe),
            libc::EINVAL if cause.contains("inline bytes") => diagnosis.hold(Doubt::SizeProbe),
            _ => diagnosis.report(),
        }
    }
}

fn usual_fix(verb: &str, errno: c_int) -> &'static str {
    match (errno, verb) {
        (libc::EIO, _) => "the card has failed or was removed: close it, and read the kernel log",
        (libc::EOPNOTSUPP, _) => "do without it on this card; `ibv_devinfo -v` lists what it has",
        (libc::EINVAL, "ibv_create_qp") => {
            "keep cap within max_qp_wr and max_sge, and max_inline_data within one WQE"
        }
        (libc::EINVAL, "ibv_create_srq") => "keep attr within max_srq_wr and max_srq_sge",
        (libc::EINVAL, "ibv_create_cq" | "ibv_create_cq_ex" | "ibv_resize_cq") => {
            "keep cqe within max_cqe, and above what is unpolled"
        }
        (libc::EPERM, "ibv_create_qp" | "ibv_create_flow") => {
            "raw packet QPs and flows need CAP_NET_RAW; any queue needs `ulimit -l` above 0"
        }
        (libc::ENOMEM | libc::EPERM, _) => "raise `ulimit -l`, or free objects that are not needed",
        _ => "",
    }
}

impl Drop for ControlCall {
    fn drop(&mut self) {
        if is_on() {
            let mut model = model();
            model.control_calls = model.control_calls.saturating_sub(1);
        }
    }
}

/// Gives a refusal a better cause, if checking is on and one is found.
pub(crate) fn explained(refusal: Refusal, explain: impl FnOnce() -> Option<Advice>) -> Refusal {
    let advice = (is_checking() && refusal.errno != libc::EIO).then(explain).flatten();
    let errno = refusal.errno;
    advice.map_or(refusal, |(cause, fix)| Refusal { errno, cause: cause.into(), fix })
}

pub(crate) fn destroy_refused(object: Address, refusal: Refusal) -> Refusal {
    let is_busy = refusal.errno == libc::EBUSY;
    explained(refusal, || {
        let model = model();
        let qps = model.qps.iter().filter(|(at, _)| **at != object);
        let mut qps =
            qps.filter(|(_, qp)| [qp.send_cq, qp.receive_cq, qp.receiver].contains(&object));
        let mut receivers = model.receivers.values().filter(|queue| queue.cq == object);
        let user = qps.next().map(|(_, qp)| &qp.name).or_else(|| Some(&receivers.next()?.name));
        let cause = match user {
            Some(user) => format!("{user} still uses {}", model.name_of(object)),
            None => "it is still in use, or is a QP that is attached to a group or flow".to_owned(),
        };
        let fix =
            "detach first, then destroy QPs, SRQs, CQs, windows, regions and domains, in order";
        is_busy.then_some((cause, fix))
    })
}

pub(crate) fn registration_refused(start: *mut c_void, length: usize, refusal: Refusal) -> Refusal {
    let errno = refusal.errno;
    explained(refusal, || match errno {
        libc::EFAULT => Some((
            format!("some of the {length} bytes at {start:p} are unmapped, or are not writable"),
            "register mapped memory; read-only memory takes no write access",
        )),
        libc::EINVAL => Some((
            format!(
                "the length ({length}) or an access flag is not allowed, or iova's page offset is \
                 not that of {start:p}"
            ),
            "register 1 to max_mr_size bytes, with IBV_ACCESS_* flags only",
        )),
        _ => None,
    })
}

pub(crate) fn join_refused(group: [u8; 16], lid: u16, refusal: Refusal) -> Refusal {
    let is_invalid = refusal.errno == libc::EINVAL;
    explained(refusal, || {
        let cause =
            format!("this QP cannot join group {} with LID {lid:#x}", Ipv6Addr::from(group));
        let fix =
            "use a UD QP past RESET, a GID that starts with ff, and a LID from 0xc000 to 0xfffe";
        is_invalid.then_some((cause, fix))
    })
}
