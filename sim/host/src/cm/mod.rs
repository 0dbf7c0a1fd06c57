//! `/dev/infiniband/rdma_cm`, as Linux's `ucma` and `cma` serve it for IP addresses.
//!
//! Both ends of every connection are in this one kernel, so a message between them is an event put
//! straight into the peer's file. librdmacm moves the QPs itself, by the attributes given here.

mod address;
mod attributes;
mod connection;
mod multicast;

use std::collections::{HashMap, VecDeque};
use std::net::SocketAddr;
use std::time::Duration;

use gilboa_sim_wire::FileKind;
use gilboa_uverbs_abi::cm::{self, CmdHdr, EventResp, command, option, port_space};
use gilboa_uverbs_abi::{Plain, qp_type};

use self::address::End;
use self::connection::{Connection, Stage, Unheard};
use self::multicast::Membership;
use crate::caller::{Caller, Nobody};
use crate::errno::*;
use crate::kernel::Kernel;

/// The name of the device's file.
pub const NAME: &str = "rdma_cm";
/// A miscellaneous device: major 10, and a minor that Linux picks.
const DEVICE_NUMBER: u64 = 10 << 8 | 58;
/// The most ids and memberships that all programs together may hold.
const MOST_IDS: usize = 1 << 18;

/// The values of `enum rdma_cm_event_type`.
#[derive(Clone, Copy, PartialEq, Eq)]
enum EventKind {
    AddressResolved = 0,
    AddressError = 1,
    RouteResolved = 2,
    RouteError = 3,
    ConnectRequest = 4,
    ConnectResponse = 5,
    Unreachable = 7,
    Rejected = 8,
    Established = 9,
    Disconnected = 10,
    DeviceRemoval = 11,
    MulticastJoin = 12,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Idle,
    Bound,
    /// With room for this many more unread requests.
    Listening(u32),
    AddressResolved,
    RouteResolved,
    Connecting(Stage),
    Removed,
}

struct Id {
    file: u64,
    /// The program's name for it; 0, which silences it, until a request is accepted.
    uid: u64,
    port_space: u16,
    qp_type: u8,
    state: State,
    source: Option<SocketAddr>,
    destination: Option<SocketAddr>,
    /// Its own port, unless it is bound to every card, and its peer's.
    near: Option<End>,
    far: Option<End>,
    connection: Connection,
    events_read: u32,
    reuses_address: bool,
    one_family_only: bool,
    traffic_class: u8,
    ack_timeout: Option<u8>,
}

impl Id {
    fn new(file: u64, uid: u64, port_space: u16, qp_type: u8) -> Self {
        Self {
            file,
            uid,
            port_space,
            qp_type,
            state: State::Idle,
            source: None,
            destination: None,
            near: None,
            far: None,
            connection: Connection::default(),
            events_read: 0,
            reuses_address: false,
            one_family_only: false,
            traffic_class: 0,
            ack_timeout: None,
        }
    }

    fn is_datagram(&self) -> bool {
        self.qp_type == qp_type::UD
    }
}

/// An unread event, and the id that counts it. `event.id` may name a new id or a membership.
struct Pending {
    owner: u32,
    event: EventResp,
}

/// Every id of every open file.
#[derive(Default)]
pub struct Manager {
    files: HashMap<u64, VecDeque<Pending>>,
    ids: HashMap<u32, Id>,
    memberships: HashMap<u32, Membership>,
    /// The ids that are bound to each port of each port space.
    ports: HashMap<(u16, u16), Vec<u32>>,
    /// Requests that have found no listener yet, oldest first.
    unheard: VecDeque<Unheard>,
    last_number: u32,
    last_port: u16,
}

impl Manager {
    pub fn has_file(&self, file: u64) -> bool {
        self.files.contains_key(&file)
    }

    /// The addresses that ids listen at, in order.
    pub fn listeners(&self) -> Vec<String> {
        let listening = self.ids.values().filter(|id| matches!(id.state, State::Listening(_)));
        let mut addresses: Vec<_> =
            listening.filter_map(|id| Some(id.source?.to_string())).collect();
        addresses.sort();
        addresses
    }

    pub fn next_deadline(&self) -> Option<Duration> {
        self.unheard.front().map(|request| request.deadline)
    }

    fn new_number(&mut self) -> Result<u32> {
        require(self.ids.len() + self.memberships.len() < MOST_IDS, ENOMEM)?;
        loop {
            // librdmacm indexes a table of 2^16 entries by these, so they are reused from below.
            self.last_number += 1;
            let number = self.last_number;
            if !self.ids.contains_key(&number) && !self.memberships.contains_key(&number) {
                return Ok(number);
            }
        }
    }

    fn free_number(&mut self, number: u32) {
        self.last_number = self.last_number.min(number - 1);
    }

    /// An id that is known to exist.
    fn id(&mut self, number: u32) -> &mut Id {
        self.ids.get_mut(&number).expect("a peer or listener is forgotten when it goes")
    }

    /// An id that a program names.
    fn named(&mut self, file: u64, number: u32) -> Result<&mut Id> {
        let id = self.ids.get_mut(&number).ok_or(ENOENT)?;
        require(id.file == file, EINVAL)?;
        require(id.state != State::Removed, ENXIO)?;
        Ok(id)
    }

    /// The same, for the commands that need it to have a card.
    fn on_card(&mut self, file: u64, number: u32) -> Result<(&mut Id, End)> {
        let id = self.named(file, number)?;
        let near = id.near.ok_or(EINVAL)?;
        Ok((id, near))
    }
}

/// One command, and the thread that wrote it.
struct Request<'a> {
    file: u64,
    body: Vec<u8>,
    reply_room: usize,
    caller: &'a mut dyn Caller,
}

impl Request<'_> {
    /// The command. Fields that an older library leaves off its end are 0.
    fn parse<T: Plain>(&self) -> T {
        let mut command = T::new_zeroed();
        let length = self.body.len().min(size_of::<T>());
        command.as_mut_bytes()[..length].copy_from_slice(&self.body[..length]);
        command
    }

    /// Fails unless the reply has room for this many bytes.
    fn expect_room(&self, least: usize) -> Result<()> {
        require(self.reply_room >= least, ENOSPC)
    }

    fn reply(&mut self, address: u64, reply: &impl Plain) -> Result<()> {
        let bytes = reply.as_bytes();
        self.caller.write(address, &bytes[..bytes.len().min(self.reply_room)])
    }
}

fn event(kind: EventKind, status: i32, parameters: &impl Plain) -> EventResp {
    let mut event = EventResp { event: kind as u32, status, ..EventResp::default() };
    event.param[..size_of_val(parameters)].copy_from_slice(parameters.as_bytes());
    event
}

impl Kernel {
    pub(crate) fn open_manager(&mut self, caller: &mut dyn Caller) -> Result<u64> {
        let (file, descriptor) = self.install(FileKind::Device, DEVICE_NUMBER, caller)?;
        self.cm.files.insert(file, VecDeque::new());
        Ok(descriptor.into())
    }

    /// Ends the ids of a file that nobody holds any more, which tells their peers.
    pub(crate) fn release_manager(&mut self, file: u64) {
        if self.cm.files.remove(&file).is_some() {
            let own = self.cm.ids.iter().filter(|(_, id)| id.file == file);
            for number in own.map(|(&number, _)| number).collect::<Vec<_>>() {
                self.remove_id(number, &mut Nobody);
            }
        }
    }

    /// Tells the ids on a card that it is being removed.
    pub(crate) fn remove_from_manager(&mut self, card: usize) {
        let bound = self.cm.ids.iter().filter(|(_, id)| id.near.is_some_and(|it| it.card == card));
        let bound: Vec<u32> = bound.map(|(&number, _)| number).collect();
        for &number in &bound {
            self.notify(number, event(EventKind::DeviceRemoval, 0, &()));
        }
        for number in bound {
            self.hang_up(number);
            self.cm.id(number).state = State::Removed;
        }
    }

    /// Carries out a command. `None` means that it must wait for an event.
    pub(crate) fn write_manager(
        &mut self,
        file: u64,
        address: u64,
        length: u64,
        caller: &mut dyn Caller,
    ) -> Result<Option<u64>> {
        let header_size = size_of::<CmdHdr>() as u64;
        require(length >= header_size, EINVAL)?;
        let header: CmdHdr = caller.read_value(address)?;
        require(u64::from(header.r#in) + header_size <= length, EINVAL)?;
        let body = caller.read_bytes(address.wrapping_add(header_size), header.r#in.into())?;
        let request = &mut Request { file, body, reply_room: header.out.into(), caller };
        match header.cmd {
            command::GET_EVENT => return Ok(self.get_event(request)?.then_some(length)),
            command::CREATE_ID => self.create_id(request),
            command::DESTROY_ID => self.destroy_id(request),
            command::MIGRATE_ID => self.migrate_id(request),
            command::SET_OPTION => self.set_option(request),
            command::BIND_IP => self.bind_ip(request),
            command::LISTEN => self.listen(request),
            command::RESOLVE_IP => self.resolve_ip(request),
            command::RESOLVE_ROUTE => self.resolve_route(request),
            command::QUERY_ROUTE => self.query_route(request),
            command::INIT_QP_ATTR => self.init_qp_attr(request),
            command::CONNECT => self.connect(request),
            command::ACCEPT => self.accept(request),
            command::REJECT => self.reject(request),
            command::NOTIFY => self.note_first_message(request),
            command::DISCONNECT => self.disconnect(request),
            command::JOIN_IP_MCAST => self.join_group(request),
            command::LEAVE_MCAST => self.leave_group(request),
            // librdmacm tries the commands that came with AF_IB, and does without them.
            _ => Err(ENOSYS),
        }?;
        Ok(Some(length))
    }

    fn enqueue(&mut self, owner: u32, event: EventResp) {
        let file = self.cm.id(owner).file;
        if let Some(queue) = self.cm.files.get_mut(&file) {
            queue.push_back(Pending { owner, event });
            self.set_readable(file);
        }
    }

    /// Gives an id an event of its own.
    fn notify(&mut self, number: u32, event: EventResp) {
        let uid = self.cm.id(number).uid;
        if uid != 0 {
            self.enqueue(number, EventResp { uid, id: number, ..event });
        }
    }

    /// Takes back those of a file's unread events that are `wanted`.
    fn withdraw(
        &mut self,
        file: u64,
        caller: &mut dyn Caller,
        wanted: impl Fn(&Pending) -> bool,
    ) -> VecDeque<Pending> {
        let Some(queue) = self.cm.files.get_mut(&file) else { return VecDeque::new() };
        let withdrawn;
        (withdrawn, *queue) = queue.drain(..).partition(wanted);
        if queue.is_empty() {
            self.set_unreadable(file, caller);
        }
        withdrawn
    }

    fn get_event(&mut self, request: &mut Request) -> Result<bool> {
        request.expect_room(std::mem::offset_of!(EventResp, reserved))?;
        let command: cm::GetEvent = request.parse();
        let queue = self.cm.files.get_mut(&request.file).ok_or(EBADF)?;
        if let Some(pending) = queue.front() {
            request.reply(command.response, &pending.event)?;
        }
        let pending = queue.pop_front();
        if queue.is_empty() {
            self.set_unreadable(request.file, request.caller);
        }
        let Some(Pending { owner, event }) = pending else { return Ok(false) };
        let id = self.cm.id(owner);
        id.events_read = id.events_read.wrapping_add(1);
        match (&mut id.state, event.event) {
            (State::Listening(room), kind) if kind == EventKind::ConnectRequest as u32 => {
                *room += 1
            }
            _ => self
                .cm
                .memberships
                .get_mut(&event.id)
                .into_iter()
                .for_each(|it| it.events_read += 1),
        }
        Ok(true)
    }

    fn create_id(&mut self, request: &mut Request) -> Result<()> {
        request.expect_room(size_of::<u32>())?;
        let command: cm::CreateId = request.parse();
        let qp_type = match command.ps {
            port_space::TCP => qp_type::RC,
            port_space::UDP | port_space::IPOIB => qp_type::UD,
            port_space::IB => command.qp_type,
            _ => return Err(EINVAL),
        };
        let number = self.cm.new_number()?;
        request.reply(command.response, &number)?;
        self.cm.ids.insert(number, Id::new(request.file, command.uid, command.ps, qp_type));
        Ok(())
    }

    fn destroy_id(&mut self, request: &mut Request) -> Result<()> {
        request.expect_room(size_of::<u32>())?;
        let command: cm::DestroyId = request.parse();
        let id = self.cm.ids.get(&command.id).ok_or(ENOENT)?;
        require(id.file == request.file, EINVAL)?;
        let events_read = id.events_read;
        self.remove_id(command.id, request.caller);
        request.reply(command.response, &events_read)
    }

    fn remove_id(&mut self, number: u32, caller: &mut dyn Caller) {
        let Some(file) = self.cm.ids.get(&number).map(|id| id.file) else { return };
        self.hang_up(number);
        for Pending { event, .. } in
            self.withdraw(file, caller, |it| it.owner == number || it.event.id == number)
        {
            // A request that nobody has read has an id that nobody knows.
            if event.event == EventKind::ConnectRequest as u32 && event.id != number {
                self.remove_id(event.id, caller);
            }
        }
        self.cm.memberships.retain(|_, membership| membership.owner != number);
        self.cm.unbind(number);
        self.cm.ids.remove(&number);
        self.cm.free_number(number);
    }

    fn migrate_id(&mut self, request: &mut Request) -> Result<()> {
        let command: cm::MigrateId = request.parse();
        let (old, _) = request.caller.identify(command.fd as i32).map_err(|_| ENOENT)?;
        require(self.cm.has_file(old), EINVAL)?;
        let id = self.cm.named(old, command.id)?;
        id.file = request.file;
        let events_read = id.events_read;
        for Pending { owner, event } in
            self.withdraw(old, request.caller, |it| it.owner == command.id)
        {
            if let Some(child) = self.cm.ids.get_mut(&event.id) {
                child.file = request.file;
            }
            self.enqueue(owner, event);
        }
        request.reply(command.response, &events_read)
    }

    fn set_option(&mut self, request: &mut Request) -> Result<()> {
        let command: cm::SetOption = request.parse();
        let id = self.cm.named(request.file, command.id)?;
        require(command.level == 0, ENOSYS)?;
        let size = match command.optname {
            option::TOS | option::ACK_TIMEOUT => 1,
            option::REUSEADDR | option::AFONLY => 4,
            _ => return Err(ENOSYS),
        };
        require(command.optlen == size, EINVAL)?;
        let value = request.caller.read_bytes(command.optval, size as usize)?;
        let is_on = value.iter().any(|&byte| byte != 0);
        match command.optname {
            option::TOS => id.traffic_class = value[0],
            option::ACK_TIMEOUT => {
                require(matches!(id.qp_type, qp_type::RC | qp_type::XRC_INI), EINVAL)?;
                id.ack_timeout = Some(value[0]);
            }
            option::REUSEADDR => {
                let listens = matches!(id.state, State::Listening(_));
                require((is_on && !listens) || id.state == State::Idle, EINVAL)?;
                id.reuses_address = is_on;
            }
            _ => {
                require(matches!(id.state, State::Idle | State::Bound), EINVAL)?;
                id.one_family_only = is_on;
            }
        }
        Ok(())
    }
}
