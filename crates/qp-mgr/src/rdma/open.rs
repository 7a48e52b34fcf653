//! Creates a queue pair on a real card, as large as the settings ask and the card allows.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use shunt_cq_mgr::CompletionMemory;
use shunt_device::SlowReading;
use shunt_mlx5::BadGeometry;
use shunt_mlx5::wqe::STRIDES_PER_WQE;
use shunt_netlink::Netlink;
use shunt_settings::{DeviceChoice, Settings};
use shunt_verbs::{
    CardClock, CompletionChannel, CompletionQueue, Context, DeviceMemory, DropCount, LinkMatch,
    PeerAccess, ProtectionDomain, QueuePair, QueueSizes, Reading, StridingQueue, Transport,
};

use super::{Attachment, CardCommands, DISTRUSTS_IPOIB_TSO, Failover, Moderator, RdmaControl};
use crate::link::Peers;
use crate::{
    Buffers, Direct, DirectMemory, Features, Link, OpenError, Plan, ReceiveMemory, SendMemory,
    StridingSlots, Verbs,
};

/// A payload that wraps in its ring is two pieces.
const GATHER_PIECES: u32 = 2;
/// An inline limit that every mlx5 card takes, in a WQE of four blocks.
const MODEST_INLINE: u32 = 204;
const BLOCKS_PER_SEND: u32 = 4;

/// A queue pair on a real card, with the data path that the card and the settings call for.
#[expect(clippy::large_enum_variant, reason = "it is taken apart as soon as it is returned")]
pub enum RdmaDevice {
    /// The `mlx5` device.
    Mlx5(crate::QueuePair<RdmaControl, Direct>),
    /// The `mlx5` device with a striding receive queue.
    Striding(crate::QueuePair<RdmaControl, Direct, StridingSlots>),
    /// The `verbs` device.
    Verbs(crate::QueuePair<RdmaControl, Verbs>),
}

impl RdmaDevice {
    /// Each device opens a context of its own, so that its doorbell register is shared with nothing.
    pub fn open(attachment: &Attachment, settings: &Settings) -> Result<Self, OpenError> {
        match Self::open_as(attachment, settings, settings.striding) {
            Err(error) if settings.striding => {
                tracing::warn!("trying without a striding queue, because: {error}");
                Self::open_as(attachment, settings, false)
            }
            outcome => outcome,
        }
    }

    fn open_as(
        attachment: &Attachment,
        settings: &Settings,
        may_stride: bool,
    ) -> Result<Self, OpenError> {
        let context = Context::open(&attachment.port.device)?;
        let port = attachment.port.number;
        let (limits, status) = (context.limits()?, context.port(port)?);
        let (transport, checksums) = match attachment.underlay {
            Some(underlay) if !status.ethernet => {
                (Transport::Ipoib { port, underlay }, limits.ipoib_checksums)
            }
            None if status.ethernet => (Transport::Ethernet { port }, limits.ethernet_checksums),
            _ => return Err(OpenError::NoCard),
        };
        let can_be_direct = context.is_mlx5() && checksums && limits.pieces >= GATHER_PIECES;
        let direct = match settings.device {
            DeviceChoice::Mlx5 if !can_be_direct => return Err(OpenError::NotMlx5),
            choice => can_be_direct && choice != DeviceChoice::Verbs,
        };
        if attachment.is_lag && !attachment.port.has_lag_name() && context.lag_ports() < 2 {
            return Err(OpenError::NotLag);
        }
        // With pages above 4 KiB the kernel maps mlx5's clock page, but not its counter.
        let clock = limits.clock.filter(|_| context.ticks().is_some());
        let has_clock = clock.is_some() || limits.clock.is_some() && context.clock().is_some();
        let segmentation = match status.ethernet {
            true if checksums => limits.segmentation as usize,
            // Linux offers TSO on IPoIB wherever mlx5 has checksums there, but libmlx5 cannot post it.
            false if direct && !DISTRUSTS_IPOIB_TSO.load(Relaxed) => u16::MAX.into(),
            _ => 0,
        };
        let features = Features {
            mtu: attachment.mtu as usize,
            port_mtu: attachment.port_mtu as usize,
            queue_depth: limits.queue_depth.min(limits.completions),
            segmentation,
            striding: may_stride && direct && status.ethernet && context.has_striding_queues(),
            multi_packet: direct && status.ethernet && context.has_multi_packet_sends(),
            pacing: status.ethernet && limits.pacing.is_some(),
            clock: has_clock,
            counter: clock.is_some(),
            node: attachment.port.node,
        };
        let mut plan = Plan::new(&features, settings);

        let domain = ProtectionDomain::new(&context)?;
        let channel = CompletionChannel::new(&context)?;
        let completions =
            completion_queues(&context, &channel, &mut plan, direct, limits.completions)?;
        let pieces = if direct { GATHER_PIECES } else { 1 };
        let queue_pair = fit_queue_pair(&mut plan, pieces, status.ethernet, |sizes| {
            QueuePair::new(&domain, transport, sizes, &completions[0], &completions[1])
        })?;
        let Attachment { mac, vlan, .. } = *attachment;
        let link_match = status.ethernet.then_some(LinkMatch { mac, vlan });
        let striding = plan
            .strides()
            .map(|strides| StridingQueue::new(&domain, strides / STRIDES_PER_WQE, &completions[1]))
            .transpose()?;
        let destination = match &striding {
            Some(queue) => QueuePair::leading_to(queue, port)?,
            None => Arc::clone(&queue_pair),
        };
        let commands = CardCommands::new(&destination, Arc::clone(&domain), link_match, direct);
        let buffers = Buffers::new(&plan, |arena| {
            // SAFETY: the arena is a mapping of its own, which the device unmaps after the region.
            Ok::<_, OpenError>(unsafe { commands.add_region(arena, true) }?.0)
        })?;

        let link = match attachment.underlay {
            Some(_) => Link::Ipoib(Peers::new(&domain, port)),
            None => attachment.vlan.map_or(Link::Ethernet, Link::Vlan),
        };
        let clock = clock.filter(|_| plan.features.clock);
        let clock = clock.map(|rate| CardClock::new(rate, || Reading::of(&context)));
        let watch = |failover: Failover| {
            Netlink::open().map(|mut it| SlowReading::new(move || failover.has_happened(&mut it)))
        };
        let has_failed_over = attachment.failover.map(watch).transpose();
        let moderation = limits.moderation.filter(|_| settings.moderation);
        let device_memory =
            device_memory(&domain, settings.device_memory.min(limits.device_memory), direct);
        let control = RdmaControl {
            striding: striding.clone(),
            lag_ports: if attachment.is_lag && settings.lag_spread {
                context.lag_ports()
            } else {
                0
            },
            moderator: moderation
                .and_then(|most| Moderator::start(&completions[1], most, settings)),
            uses_ipoib_tso: !status.ethernet && plan.features.segmentation != 0,
            queue_pair: Arc::clone(&queue_pair),
            commands,
            channel,
            context,
            attachment: attachment.clone(),
            has_failed_over: has_failed_over.map_err(OpenError::Links)?,
            rate_range: limits.pacing,
            lag_port: None,
            snapshot: None,
            clock,
            drops: DropCount::new(&attachment.port),
            is_half_failed: false,
        };
        shunt_verbs::keep_mappings_from_children();
        let offloads = [
            ("striding", striding.is_some()),
            ("multi-packet", plan.features.multi_packet && attachment.vlan.is_none()),
            ("device-memory", device_memory.is_some()),
            ("moderation", moderation.is_some()),
            ("lag-spread", control.lag_ports != 0),
            ("tso", plan.features.segmentation != 0),
        ];
        let offloads = offloads.iter().filter_map(|&(name, is_used)| is_used.then_some(name));
        tracing::debug!("offloads in use: {}", offloads.collect::<Vec<_>>().join(" "));
        if !direct {
            let parts = Verbs::parts(queue_pair, completions, buffers, checksums);
            return Ok(Self::Verbs(crate::QueuePair::start(
                control,
                parts,
                &plan,
                link,
                status.active,
            )?));
        }
        let memory = expose(&queue_pair, striding.as_deref(), &completions)?;
        Ok(if striding.is_some() {
            // SAFETY: the control plane keeps the queues alive, and never posts to them or polls them.
            let parts = unsafe { Direct::striding_parts(memory, buffers, &plan) }?;
            let device = crate::QueuePair::start(control, parts, &plan, link, status.active)?;
            Self::Striding(device.sending_from(device_memory))
        } else {
            // SAFETY: as above.
            let parts = unsafe { Direct::parts(memory, buffers, &plan) }?;
            let device = crate::QueuePair::start(control, parts, &plan, link, status.active)?;
            Self::Mlx5(device.sending_from(device_memory))
        })
    }
}

fn device_memory(domain: &Arc<ProtectionDomain>, len: usize, direct: bool) -> Option<DeviceMemory> {
    let memory =
        (direct && len != 0).then(|| DeviceMemory::new(domain, len, PeerAccess::default()))?;
    memory.inspect_err(|error| tracing::warn!("sending from host memory: {error}")).ok()
}

/// The completion queues for sends and for receives. It cuts `plan` down to what they can do.
fn completion_queues(
    context: &Arc<Context>,
    channel: &Arc<CompletionChannel>,
    plan: &mut Plan,
    direct: bool,
    most_entries: u32,
) -> Result<[Arc<CompletionQueue>; 2], OpenError> {
    let entries = if direct { plan.sends * BLOCKS_PER_SEND } else { plan.sends };
    let is_stamped = plan.features.clock && !direct;
    let create = if is_stamped { CompletionQueue::stamped } else { CompletionQueue::new };
    let sent = create(context, entries.min(most_entries), None)?;
    // Each stride may need an entry, and libmlx5 adds one to the number that it is asked for.
    let received =
        create(context, plan.strides().map_or(plan.receives, |it| it - 1), Some(channel))?;
    let depth = |queue: &CompletionQueue| 1 << queue.capacity().max(Plan::SMALLEST_QUEUE).ilog2();
    plan.features.clock &= direct || sent.is_stamped() && received.is_stamped();
    plan.sends = plan.sends.min(depth(&sent));
    plan.receives = plan.receives.min(depth(&received));
    Ok([sent, received])
}

/// No query gives the largest inline send, or how that limits the depth, so this asks for less until
/// the card accepts.
fn fit_queue_pair(
    plan: &mut Plan,
    pieces: u32,
    is_ethernet: bool,
    create: impl Fn(QueueSizes) -> shunt_verbs::Result<Arc<QueuePair>>,
) -> Result<Arc<QueuePair>, OpenError> {
    let segments = is_ethernet && plan.features.segmentation != 0;
    let asked = QueueSizes {
        sends: plan.sends,
        receives: plan.strides().map_or(plan.receives, |_| 0),
        pieces,
        inline: plan.inline_limit as u32,
        segmentation_header: if segments { Plan::LONGEST_HEADERS as u16 } else { 0 },
    };
    let mut sizes = asked;
    let queue_pair = loop {
        match create(sizes) {
            Err(error) if !error.is_about_size() => return Err(error.into()),
            Err(_) if sizes.inline > MODEST_INLINE => sizes.inline = MODEST_INLINE,
            Err(_) if sizes.sends > Plan::SMALLEST_QUEUE => sizes.sends /= 2,
            Err(_) if sizes.inline != 0 => sizes = QueueSizes { inline: 0, ..asked },
            outcome => break outcome?,
        }
    };
    if sizes != asked {
        let refused = format!("{} sends of {} inline bytes", asked.sends, asked.inline);
        tracing::warn!("the card refused {refused}; using {} of {}", sizes.sends, sizes.inline);
    }
    plan.sends = sizes.sends;
    plan.inline_limit = plan.inline_limit.min(queue_pair.sizes().inline as usize);
    Ok(queue_pair)
}

fn expose(
    queue_pair: &QueuePair,
    striding: Option<&StridingQueue>,
    [sent, received]: &[Arc<CompletionQueue>; 2],
) -> Result<DirectMemory, OpenError> {
    let queues = queue_pair.expose()?;
    let completions = |queue: &CompletionQueue| -> Result<_, OpenError> {
        let layout = queue.expose()?;
        Ok(CompletionMemory {
            ring: address(layout.buf)?,
            entries: layout.cqe_cnt,
            entry_size: layout.cqe_size,
            record: address(layout.dbrec)?,
            page: address(layout.cq_uar)?,
            number: layout.cqn,
        })
    };
    let (ring, entries, stride, record) = match striding.map(StridingQueue::expose).transpose()? {
        Some(queue) => (queue.buf, queue.wqe_cnt, queue.stride, queue.dbrec),
        None => (queues.rq_buf, queues.rq_wqe_cnt, queues.rq_stride, queues.dbrec),
    };
    Ok(DirectMemory {
        send: SendMemory {
            ring: address(queues.sq_buf)?,
            blocks: queues.sq_wqe_cnt,
            record: address(queues.dbrec)?,
            register: address(queues.bf_reg)?,
            blueflame_size: queues.bf_size,
            number: queue_pair.number(),
        },
        receive: ReceiveMemory { ring: address(ring)?, entries, stride, record: address(record)? },
        completions: [completions(sent)?, completions(received)?],
    })
}

fn address<T>(pointer: *mut T) -> Result<NonNull<T>, BadGeometry> {
    NonNull::new(pointer).ok_or(BadGeometry("queue address"))
}
