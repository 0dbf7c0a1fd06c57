//! Protection domains, XRC domains, regions and windows.

use std::sync::Arc;

use gilboa_sim_engine::{Access, Family, Region, WindowKind};
use gilboa_sim_wire::PAGE;
use gilboa_uverbs_abi::*;
use zerocopy::IntoBytes;

use super::Session;
use super::objects::{Detail, Hold, Kind, Object};
use super::pinning::Pinned;
use crate::errno::*;

/// The rights under which memory may come to be written.
const WRITING: u32 =
    access::LOCAL_WRITE | access::REMOTE_WRITE | access::REMOTE_ATOMIC | access::MW_BIND;

fn check_access(flags: u32) -> Result<()> {
    let known = WRITING
        | access::REMOTE_READ
        | access::ZERO_BASED
        | access::HUGETLB
        | access::OPTIONAL_RANGE;
    let needs_local_write = flags & (access::REMOTE_WRITE | access::REMOTE_ATOMIC) != 0;
    require(flags & !known == 0 && (!needs_local_write || flags & access::LOCAL_WRITE != 0), EINVAL)
}

impl Session<'_> {
    pub(super) fn allocate_pd(&mut self, _: AllocPd) -> Result<AllocPdResp> {
        let lease = self.device().pds.take()?;
        self.driver_reply(lease.first().as_bytes())?;
        Ok(AllocPdResp { pd_handle: self.commit(Object::leasing(Kind::Pd, lease, Vec::new())) })
    }

    pub(super) fn deallocate_pd(&mut self, command: DeallocPd) -> Result<()> {
        self.destroy(Kind::Pd, command.pd_handle).map(drop)
    }

    pub(super) fn open_xrcd(&mut self, command: OpenXrcd) -> Result<OpenXrcdResp> {
        let inode = (command.fd as i32 != -1)
            .then(|| self.caller.identify(command.fd as i32))
            .transpose()?;
        let device = self.device();
        device.shared_xrcds.retain(|_, domain| domain.strong_count() > 0);
        let flags = command.oflags as i32;
        let domain = match inode.and_then(|inode| device.shared_xrcds.get(&inode)?.upgrade()) {
            Some(domain) => require(flags & libc::O_EXCL == 0, EINVAL).map(|()| domain)?,
            None => {
                require(inode.is_none() || flags & libc::O_CREAT != 0, EAGAIN)?;
                Arc::new(device.xrcds.take()?)
            }
        };
        device.shared_xrcds.extend(inode.map(|inode| (inode, Arc::downgrade(&domain))));
        Ok(OpenXrcdResp {
            xrcd_handle: self.commit(Object::new(Kind::Xrcd, domain.first(), vec![domain])),
        })
    }

    pub(super) fn close_xrcd(&mut self, command: CloseXrcd) -> Result<()> {
        self.destroy(Kind::Xrcd, command.xrcd_handle).map(drop)
    }

    /// A new object whose number is a key. Only Tavor has the table index in the low bits.
    fn keyed(&mut self, kind: Kind, holds: Vec<Hold>) -> Result<Object> {
        let mut object = Object::leasing(kind, self.device().key_indices.take()?, holds);
        object.number <<= if self.family() == Family::Tavor { 0 } else { 8 };
        Ok(object)
    }

    /// mlx4 pins for writing where it can, so that rights may be added later.
    fn pin_region(&mut self, start: u64, length: u64, flags: u32) -> Result<Pinned> {
        match self.pin(start, length, flags & WRITING != 0 || self.is_mlx4()) {
            Err(EFAULT) if flags & WRITING == 0 => self.pin(start, length, false),
            pinned => pinned,
        }
    }

    pub(super) fn register_region(&mut self, command: RegMr) -> Result<RegMrResp> {
        let RegMr { start, length, hca_va, access_flags, .. } = command;
        require(start % PAGE == hca_va % PAGE, EINVAL)?;
        check_access(access_flags)?;
        let domain = self.object(Kind::Pd, command.pd_handle)?;
        let (pd, hold) = (domain.number, Arc::clone(&domain.users));
        let memory = Some(self.pin_region(start, length, access_flags)?);
        let mut object = self.keyed(Kind::Region, Vec::new())?;
        object.detail = Detail::Region { pd: hold, memory };
        let (key, access) = (object.number, Access::from_bits_truncate(access_flags));
        let region =
            Region { key, pd, start: hca_va, length, access, place: self.caller.place(start) };
        self.kernel.fabric.register(self.context.card, region)?;
        self.device().regions.insert(key, region);
        Ok(RegMrResp { mr_handle: self.commit(object), lkey: key, rkey: key })
    }

    pub(super) fn reregister_region(&mut self, command: ReregMr) -> Result<ReregMrResp> {
        let changes = |flag| command.flags & flag != 0;
        require(command.flags != 0, EINVAL)?;
        require(
            !changes(!(rereg::CHANGE_TRANSLATION | rereg::CHANGE_PD | rereg::CHANGE_ACCESS)),
            EOPNOTSUPP,
        )?;
        require(
            !changes(rereg::CHANGE_TRANSLATION) || command.start % PAGE == command.hca_va % PAGE,
            EINVAL,
        )?;
        let key = self.object(Kind::Region, command.mr_handle)?.number;
        let mut region = *self.device().regions.get(&key).ok_or(EINVAL)?;
        if changes(rereg::CHANGE_ACCESS) {
            check_access(command.access_flags)?;
            region.access = Access::from_bits_truncate(command.access_flags);
        }
        let mut new_pd = Vec::new();
        if changes(rereg::CHANGE_PD) {
            region.pd = self.depend_on(Kind::Pd, command.pd_handle, &mut new_pd)?;
        }
        let (_, memory) = self.region_detail(command.mr_handle)?;
        let is_writable = memory.as_ref().is_some_and(|memory| memory.is_writable);
        require(
            is_writable || !changes(rereg::CHANGE_ACCESS) || command.access_flags & WRITING == 0,
            EPERM,
        )?;
        if changes(rereg::CHANGE_TRANSLATION) {
            *memory = None;
            let pinned = self.pin_region(command.start, command.length, region.access.bits())?;
            *self.region_detail(command.mr_handle)?.1 = Some(pinned);
            region = Region {
                start: command.hca_va,
                length: command.length,
                place: self.caller.place(command.start),
                ..region
            };
        }
        self.kernel.fabric.reregister(self.context.card, region)?;
        self.device().regions.insert(key, region);
        if let Some(hold) = new_pd.pop() {
            *self.region_detail(command.mr_handle)?.0 = hold;
        }
        Ok(ReregMrResp { lkey: key, rkey: key })
    }

    fn region_detail(&mut self, handle: u32) -> Result<(&mut Hold, &mut Option<Pinned>)> {
        match &mut self.object(Kind::Region, handle)?.detail {
            Detail::Region { pd, memory } => Ok((pd, memory)),
            _ => Err(EIO),
        }
    }

    pub(super) fn deregister_region(&mut self, command: DeregMr) -> Result<()> {
        self.destroy(Kind::Region, command.mr_handle).map(drop)
    }

    pub(super) fn allocate_window(&mut self, command: AllocMw) -> Result<AllocMwResp> {
        let mut holds = Vec::new();
        let pd = self.depend_on(Kind::Pd, command.pd_handle, &mut holds)?;
        let kind = match command.mw_type {
            mw_type::TYPE_1 => WindowKind::Type1,
            mw_type::TYPE_2 => WindowKind::Type2,
            _ => return Err(EINVAL),
        };
        let object = self.keyed(Kind::Window, holds)?;
        self.kernel.fabric.create_window(self.context.card, object.number, pd, kind)?;
        Ok(AllocMwResp { rkey: object.number, mw_handle: self.commit(object) })
    }

    pub(super) fn deallocate_window(&mut self, command: DeallocMw) -> Result<()> {
        self.destroy(Kind::Window, command.mw_handle).map(drop)
    }
}
