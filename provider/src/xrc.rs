//! The receiving side of XRC: one connection to a node reaches every process on it.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::Arc;

use gilboa_driver::{Error, Qp, Result, Xrcd};
use gilboa_wqe::Transport as Format;

use crate::completion_queue::CompletionQueue;
use crate::device::Device;
use crate::endpoint::Endpoint;
use crate::family::{Any, Select};
use crate::options::Options;
use crate::pair::Pair;
use crate::port;
use crate::process::ProcessLocal;
use crate::receiver::{Domain, SharedReceiver};
use crate::sealed::Sealed;
use crate::transport::{Connected, Role, XRC_TARGET, Xrc};

/// The processes of a node that receive through the same [`XrcTarget`]s.
#[derive(Debug)]
pub struct XrcDomain<F = Any> {
    domain: Arc<Domain>,
    _family: std::marker::PhantomData<F>,
}

/// The receiving end of an XRC connection. It lives until every process that has it drops it.
#[derive(Debug)]
pub struct XrcTarget(Pair);

impl Sealed for XrcTarget {}

impl Role for XrcTarget {
    const CODE: u8 = XRC_TARGET;
}

impl Connected for Xrc {
    type Peer = XrcTarget;
}

impl<F: Select> Device<F> {
    /// The domain that all processes share which open the same file. The file is created if need be,
    /// and its contents do not matter.
    pub fn xrc_domain(&self, path: impl AsRef<Path>) -> Result<XrcDomain<F>> {
        self.shared.context.require_connectx("XRC")?;
        let path = path.as_ref();
        let file =
            File::open(path).or_else(|_| File::options().append(true).create(true).open(path));
        let file = file.map_err(|error| {
            Error::from(error).during(format_args!("cannot open {}", path.display()))
        })?;
        let xrcd = Xrcd::open(&self.shared.context, file.as_raw_fd(), libc::O_CREAT)?;
        let domain =
            Arc::new(Domain { xrcd: ProcessLocal::new(xrcd), device: self.shared.clone() });
        Ok(XrcDomain { domain, _family: std::marker::PhantomData })
    }
}

impl<F: Select> XrcDomain<F> {
    /// This process's receives, sized like [`Device::shared_receiver`]'s, which complete on `cq`.
    pub fn receiver(
        &self,
        cq: &mut CompletionQueue<F>,
        options: &Options,
    ) -> Result<SharedReceiver<F>> {
        SharedReceiver::new(&self.domain.device, options, Some((&self.domain, cq)))
    }

    /// A new target, for one sender to connect to.
    pub fn target(&self, options: &Options) -> Result<XrcTarget> {
        let pair = self.pair(options, |cookie| Qp::xrc_target(&self.domain.xrcd, cookie))?;
        pair.initialise(Format::Xrc)?;
        Ok(XrcTarget(pair))
    }

    /// Shares in a target that another process has created, so that it outlives that process.
    pub fn open_target(&self, endpoint: &Endpoint<XrcTarget>) -> Result<XrcTarget> {
        let open = |cookie| Qp::open_xrc_target(&self.domain.xrcd, endpoint.qp_number(), cookie);
        let mut pair = self.pair(&Options::new(), open)?;
        pair.wire = endpoint.wire;
        Ok(XrcTarget(pair))
    }

    /// A receive QP, which has no rings.
    fn pair(&self, options: &Options, create: impl FnOnce(u64) -> Result<Qp>) -> Result<Pair> {
        let device = &self.domain.device;
        let port = port::choose(&device.context, &device.recent_ports, options)?;
        let cookie = device.monitor().new_cookie();
        Ok(Pair::new(device, (create(cookie)?, cookie), port, options, Some(self.domain.clone())))
    }
}

impl XrcTarget {
    /// What the sender needs in order to reach this target.
    pub fn endpoint(&self) -> Endpoint<Self> {
        Endpoint::of(self.0.wire)
    }

    /// Starts receiving from `sender`. The process that created the target does this, once.
    pub fn connect(&self, sender: &Endpoint<Xrc>) -> Result<()> {
        self.0.receive_from(&sender.wire, true)
    }
}
