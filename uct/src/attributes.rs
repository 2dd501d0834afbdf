//! What an interface and a memory domain can do, and what it costs.

use crate::{AtomicOps, Width};

bitflags::bitflags! {
    /// The operations and properties of an interface.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Capabilities: u32 {
        /// `am_short`.
        const AM_SHORT = 1;
        /// `am_bcopy`.
        const AM_BCOPY = 1 << 1;
        /// `am_zcopy`.
        const AM_ZCOPY = 1 << 2;
        /// `put_short`.
        const PUT_SHORT = 1 << 3;
        /// `put_bcopy`.
        const PUT_BCOPY = 1 << 4;
        /// `put_zcopy`.
        const PUT_ZCOPY = 1 << 5;
        /// `put_immediate`.
        const PUT_IMMEDIATE = 1 << 6;
        /// `get_short`, which completes at once.
        const GET_SHORT = 1 << 7;
        /// `get_bcopy`.
        const GET_BCOPY = 1 << 8;
        /// `get_zcopy`.
        const GET_ZCOPY = 1 << 9;
        /// Atomics are atomic against the target's CPU.
        const ATOMIC_CPU = 1 << 10;
        /// Atomics are atomic against others that go through the same adapter.
        const ATOMIC_DEVICE = 1 << 11;
        /// An endpoint can be connected to an interface.
        const CONNECT_TO_INTERFACE = 1 << 12;
        /// An endpoint can be connected to an endpoint.
        const CONNECT_TO_ENDPOINT = 1 << 13;
        /// A peer's death is reported.
        const PEER_FAILURE = 1 << 14;
        /// A refused operation is followed by an event that says when to retry.
        const PENDING = 1 << 15;
        /// The worker's descriptor wakes for this interface's events.
        const EVENTS = 1 << 16;
        /// Peers on other hosts can be reached.
        const INTER_NODE = 1 << 17;
        /// Put, get and atomics need a [mappable](crate::RemoteKey::is_mappable) key.
        const RMA_NEEDS_MAPPING = 1 << 18;
        /// Put, get and atomics need the target to make progress.
        const RMA_NEEDS_PROGRESS = 1 << 19;
        /// A batch of operations is posted with one doorbell.
        const BATCH = 1 << 20;
        /// A long `am_zcopy` is dispatched before all of it has arrived.
        const AM_STREAMED = 1 << 21;
        /// A message's payload can be [held](crate::Core::hold_payload) where it arrived.
        const AM_HELD_IN_PLACE = 1 << 22;
        /// [`open_window`](crate::Core::open_window).
        const WINDOWS = 1 << 23;
    }
}

/// The limits of one kind of operation, in bytes. A message's 64-bit header is not counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// The largest short operation.
    pub max_short: usize,
    /// The largest bcopy operation.
    pub max_bcopy: usize,
    /// The smallest zcopy operation.
    pub min_zcopy: usize,
    /// The largest zcopy operation, its prefix included.
    pub max_zcopy: usize,
    /// The buffer alignment at which zcopy is fastest.
    pub alignment: usize,
    /// The size at which the transport cuts an operation into packets.
    pub mtu: usize,
    /// The longest prefix of an `am_zcopy`.
    pub max_header: usize,
    /// The most pieces in a zcopy operation.
    pub max_iov: usize,
}

/// The limits of tag matching by the adapter. All are zero where it has none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct TagLimits {
    /// The limits of eager sends.
    pub eager: Limits,
    /// The largest rendezvous.
    pub max_rendezvous: usize,
    /// The most receives that can be posted.
    pub max_receives: usize,
}

/// Everything about an interface. Costs are estimates, for choosing between transports.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct InterfaceAttributes {
    /// What it can do.
    pub capabilities: Capabilities,
    /// The limits of active messages.
    pub am: Limits,
    /// The limits of put.
    pub put: Limits,
    /// The limits of get.
    pub get: Limits,
    /// The limits of tag offload.
    pub tag: TagLimits,
    /// The 32-bit atomics that it has.
    pub atomics32: AtomicOps,
    /// The 64-bit atomics that it has.
    pub atomics64: AtomicOps,
    /// The length of its device address.
    pub device_address_len: usize,
    /// The length of its interface address.
    pub interface_address_len: usize,
    /// The length of an endpoint's address; zero if endpoints have none.
    pub endpoint_address_len: usize,
    /// The most private data that a connection can carry.
    pub max_private_data: usize,
    /// The CPU time of one send, in nanoseconds.
    pub overhead_ns: f64,
    /// The one-way time of a short message, in nanoseconds.
    pub latency_ns: f64,
    /// What each endpoint adds to that, in nanoseconds.
    pub latency_growth_ns: f64,
    /// Bytes a second.
    pub bandwidth: f64,
    /// Breaks ties between interfaces of equal cost; higher is better.
    pub priority: u8,
    /// For an adapter, a hash of its port's subnet: ports with the same one probably reach each other.
    pub subnet: u16,
}

impl InterfaceAttributes {
    /// The atomics of this width.
    #[inline]
    pub fn atomics(&self, width: Width) -> AtomicOps {
        match width {
            Width::U32 => self.atomics32,
            Width::U64 => self.atomics64,
        }
    }
}

bitflags::bitflags! {
    /// The properties of a memory domain.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct DomainFlags: u16 {
        /// Its transports reach memory that rucx allocated.
        const ALLOC = 1;
        /// Its transports reach any registered memory.
        const REG = 1 << 1;
        /// Zcopy operands must be regions that are attached to it.
        const NEED_MEMH = 1 << 2;
        /// Remote access needs a key.
        const NEED_RKEY = 1 << 3;
        /// It takes advice on how memory will be used.
        const ADVISE = 1 << 4;
        /// It allocates at a given address.
        const FIXED = 1 << 5;
        /// A peer's allocation can be mapped.
        const RKEY_PTR = 1 << 6;
        /// Its peers can be reached by socket address.
        const SOCKADDR = 1 << 7;
    }
}

bitflags::bitflags! {
    /// A set of [kinds of memory](crate::MemoryKind).
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct MemoryKinds: u8 {
        /// Host memory.
        const HOST = 1;
        /// Accelerator memory.
        const DEVICE = 1 << 1;
    }
}

/// Everything about a memory domain.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DomainAttributes {
    /// The component that it belongs to, such as `ib`.
    pub component: &'static str,
    /// Its properties.
    pub flags: DomainFlags,
    /// The largest allocation.
    pub max_allocation: usize,
    /// The largest registration.
    pub max_registration: usize,
    /// The length of a packed key of a region that is attached to this domain alone.
    pub packed_key_len: usize,
    /// The kinds of memory that its transports reach.
    pub memory_kinds: MemoryKinds,
    /// The CPUs that are closest to it.
    pub local_cpus: Vec<usize>,
    /// An adapter's folder under `/sys/devices`, whose path names the bridges above it.
    pub device_path: Option<std::path::PathBuf>,
    /// The limit on the memory that adapters pin for this process, if it has one.
    pub max_pinned: Option<u64>,
}

impl DomainAttributes {
    /// The attributes of a domain that is served by the CPU.
    pub(crate) fn of_host(component: &'static str, flags: DomainFlags) -> Self {
        let cpus = nix::sched::sched_getaffinity(nix::unistd::Pid::from_raw(0)).unwrap_or_default();
        Self {
            component,
            flags,
            max_allocation: crate::memory::max_allocation(),
            max_registration: if flags.contains(DomainFlags::REG) {
                isize::MAX as usize
            } else {
                0
            },
            packed_key_len: crate::RemoteKey::BASE_LEN,
            memory_kinds: MemoryKinds::HOST,
            device_path: None,
            max_pinned: None,
            local_cpus: (0..nix::sched::CpuSet::count())
                .filter(|&cpu| cpus.is_set(cpu) == Ok(true))
                .collect(),
        }
    }
}

impl Capabilities {
    /// Every operation flag: the capabilities of a transport that copies with the CPU.
    pub(crate) const COPYING: Self = Self::from_bits_retain((Self::ATOMIC_CPU.bits() << 1) - 1);
}

impl Limits {
    /// The limits of put and get as plain loads and stores.
    pub(crate) const ANY_COPY: Self =
        Self { max_header: 0, ..Self::of_copy(isize::MAX as usize, isize::MAX as usize) };

    /// The limits of a transport for which zcopy is one more copy.
    pub(crate) const fn of_copy(max_short: usize, max_len: usize) -> Self {
        Self {
            max_short,
            max_bcopy: max_len,
            min_zcopy: 0,
            max_zcopy: max_len,
            alignment: 64,
            mtu: max_len,
            max_header: 1024,
            max_iov: 16,
        }
    }
}
