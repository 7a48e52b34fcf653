//! Creates a queue pair on a real card, as large as the settings ask and the card allows.

use std::ptr::NonNull;
use std::sync::Arc;

use shunt_cq_mgr::CompletionMemory;
use shunt_device::SlowReading;
use shunt_mlx5::BadGeometry;
use shunt_netlink::Netlink;
use shunt_settings::{DeviceChoice, Settings};
use shunt_verbs::{
    CardClock, CompletionChannel, CompletionQueue, Context, DropCount, LinkMatch, ProtectionDomain,
    QueuePair, QueueSizes, Reading, Transport,
};

use super::{Attachment, CardCommands, Failover, RdmaControl};
use crate::link::Peers;
use crate::{
    Buffers, Direct, DirectMemory, Features, Link, OpenError, Plan, ReceiveMemory, SendMemory,
    Verbs,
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
    /// The `verbs` device.
    Verbs(crate::QueuePair<RdmaControl, Verbs>),
}

impl RdmaDevice {
    /// Each device opens a context of its own, so that its doorbell register is shared with nothing.
    pub fn open(attachment: &Attachment, settings: &Settings) -> Result<Self, OpenError> {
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
        if attachment.is_lag
            && !attachment.port.device.contains("_bond_")
            && context.lag_ports() < 2
        {
            return Err(OpenError::NotLag);
        }
        // With pages above 4 KiB the kernel maps mlx5's clock page, but not its counter.
        let clock = limits.clock.filter(|_| context.ticks().is_some());
        let has_clock = clock.is_some() || limits.clock.is_some() && context.clock().is_some();
        let can_segment = status.ethernet && checksums;
        let features = Features {
            mtu: attachment.mtu as usize,
            port_mtu: attachment.port_mtu as usize,
            queue_depth: limits.queue_depth.min(limits.completions),
            segmentation: if can_segment { limits.segmentation as usize } else { 0 },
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
        let queue_pair = fit_queue_pair(&mut plan, pieces, |sizes| {
            QueuePair::new(&domain, transport, sizes, &completions[0], &completions[1])
        })?;
        let Attachment { mac, vlan, .. } = *attachment;
        let link_match = status.ethernet.then_some(LinkMatch { mac, vlan });
        let commands = CardCommands::new(&queue_pair, Arc::clone(&domain), link_match, direct);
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
        let control = RdmaControl {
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
        Ok(if direct {
            // SAFETY: the control plane keeps the queues alive, and never posts to them or polls them.
            let parts =
                unsafe { Direct::parts(expose(&queue_pair, &completions)?, buffers, &plan) }?;
            Self::Mlx5(crate::QueuePair::start(control, parts, &plan, link, status.active)?)
        } else {
            let parts = Verbs::parts(queue_pair, completions, buffers, checksums);
            Self::Verbs(crate::QueuePair::start(control, parts, &plan, link, status.active)?)
        })
    }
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
    let received = create(context, plan.receives, Some(channel))?;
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
    create: impl Fn(QueueSizes) -> shunt_verbs::Result<Arc<QueuePair>>,
) -> Result<Arc<QueuePair>, OpenError> {
    let segments = plan.features.segmentation != 0;
    let asked = QueueSizes {
        sends: plan.sends,
        receives: plan.receives,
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
    Ok(DirectMemory {
        send: SendMemory {
            ring: address(queues.sq_buf)?,
            blocks: queues.sq_wqe_cnt,
            record: address(queues.dbrec)?,
            register: address(queues.bf_reg)?,
            blueflame_size: queues.bf_size,
            number: queue_pair.number(),
        },
        receive: ReceiveMemory {
            ring: address(queues.rq_buf)?,
            entries: queues.rq_wqe_cnt,
            stride: queues.rq_stride,
            record: address(queues.dbrec)?,
        },
        completions: [completions(sent)?, completions(received)?],
    })
}

fn address<T>(pointer: *mut T) -> Result<NonNull<T>, BadGeometry> {
    NonNull::new(pointer).ok_or(BadGeometry("queue address"))
}
