//! One open device: its card, its objects, and what happens between commands.

use shunt_device::Pacing;
use shunt_model::{Card, Error, Event, Execution, Fault, MemoryPort};
use shunt_sys::{Clock, Errno, HiddenFd};

use crate::Result;
use crate::capture::Capture;
use crate::control::{ControlFile, Environment, Settings};
use crate::drops::DropFile;
use crate::events::EventPipe;
use crate::fabric::Fabric;
use crate::identity::Identity;
use crate::mailbox::Job;
use crate::objects::{Object, Objects};
use crate::pages::Pages;
use crate::request::DRIVER;
use crate::status::StatusFile;
use crate::verbs::FlowGroups;
use crate::verbs::{device_memory, matcher};

// Values of `uverbs_default_objects`.
const REGION: u16 = 7;
const FLOW: u16 = 9;
const DEVICE_MEMORY: u16 = 14;
const TICK_MICROS: u64 = 2000;
const TICKS_PER_FULL_CHECK: u64 = 16;

/// Values of `ibv_event_type`.
mod event_type {
    pub(super) const CQ_ERROR: u32 = 0;
    pub(super) const QP_FATAL: u32 = 1;
    pub(super) const DEVICE_FATAL: u32 = 8;
    pub(super) const PORT_ACTIVE: u32 = 9;
    pub(super) const PORT_ERROR: u32 = 10;
}

pub(crate) struct Context {
    pub(crate) card: Card,
    pub(crate) settings: Settings,
    pub(crate) identity: Identity,
    pub(crate) pages: Pages,
    pub(crate) objects: Objects,
    pub(crate) channels: Vec<EventPipe>,
    pub(crate) async_events: Option<EventPipe>,
    pub(crate) complaints: Vec<String>,
    /// Why the card has no Ethernet port, if it has none.
    pub(crate) unplugged: Option<String>,
    pub(crate) is_devx: bool,
    /// The rate limit that was set last.
    pub(crate) pacing: Pacing,
    /// The count and the period of the moderation that was set last.
    pub(crate) moderation: [u16; 2],
    pub(crate) last_lag_port: u8,
    pub(crate) fabric: Fabric,
    /// A command for a flow rule is waiting for `hold_rules` to end.
    pub(crate) is_holding_rule: bool,
    pub(crate) flow_groups: FlowGroups,
    /// Commands that would have made the kernel log a warning.
    pub(crate) kernel_warnings: u64,
    status: StatusFile,
    control: ControlFile,
    /// `None` if this process may not write to the file. Its drops then go uncounted.
    drops: Option<DropFile>,
    capture: Option<Capture>,
    is_dead: bool,
    calls: u64,
    failed_calls: u64,
    has_reported_violation: bool,
    next_tick: u64,
    ticks: u64,
}

impl Context {
    pub(crate) fn open(environment: Environment, device: u32) -> Result<Self, String> {
        let directory = &environment.directory;
        let unusable = |errno| format!("cannot use {}: {errno}", directory.display());
        let identity = Identity::read(directory, device).map_err(unusable)?;
        let mut control = ControlFile::open(&directory.join("control")).map_err(unusable)?;
        let mut settings = Settings::default();
        let faults = settings.apply(&environment.words, &identity.name)?;
        let past = settings.apply(&control.new_lines(), &identity.name)?;
        let (card, unplugged) =
            make_card(&identity, &settings).map_err(|error| error.to_string())?;
        let capture = settings.capture.as_deref().map(Capture::open).transpose();
        let fabric = settings.fabric.clone().unwrap_or_else(|| directory.join("fabric"));
        let fabric = Fabric::new(fabric, identity.address.clone());
        let mut context = Self {
            card,
            drops: DropFile::open(directory, &identity.name).ok(),
            identity,
            pages: Pages::new().map_err(unusable)?,
            objects: Objects::default(),
            channels: Vec::new(),
            async_events: None,
            status: StatusFile::create(&directory.join("status")).map_err(unusable)?,
            complaints: Vec::new(),
            unplugged,
            is_devx: false,
            is_dead: false,
            calls: 0,
            failed_calls: 0,
            pacing: Pacing::default(),
            moderation: [0; 2],
            last_lag_port: 2,
            fabric,
            is_holding_rule: false,
            flow_groups: FlowGroups::default(),
            kernel_warnings: 0,
            control,
            capture: capture.map_err(|errno| format!("cannot open the capture file: {errno}"))?,
            has_reported_violation: false,
            next_tick: 0,
            ticks: 0,
            settings,
        };
        // Of the faults injected before this context was opened, only the link's state still
        // applies.
        let lasting =
            past.into_iter().filter(|fault| matches!(fault, Fault::PortDown | Fault::PortUp));
        context.apply_controls(faults.into_iter().chain(lasting).collect());
        context.step();
        Ok(context)
    }

    /// Runs the card once, and says whether it did anything.
    pub(crate) fn step(&mut self) -> bool {
        let before = self.card.counters();
        let now = Clock::exact();
        if now >= self.next_tick {
            self.next_tick = now + TICK_MICROS;
            self.tick();
        }
        self.card.before_poll();
        self.card.take_armings();
        self.publish();
        self.card.counters() != before
    }

    /// Applies new controls, runs the card and updates the status file, so that it reflects
    /// everything done so far.
    pub(crate) fn flush(&mut self) {
        self.read_control();
        self.step();
        self.report_status();
    }

    pub(crate) fn command(&mut self, job: &mut Job, pipe: Option<HiddenFd>) -> Result<()> {
        self.read_control();
        self.card.drain_port();
        self.step();
        let result = match (job.request.object, job.request.method) {
            (0, 0) => self.write_command(job, pipe),
            (DEVICE_MEMORY, 0) => device_memory::allocate_device_memory(self, &mut job.request),
            (DEVICE_MEMORY, 1) => device_memory::free_device_memory(self, &job.request),
            (REGION, 0) => device_memory::register_device_memory(self, &mut job.request),
            (FLOW, DRIVER) => matcher::create_matched_flow(self, job),
            (DRIVER.., _) => self.driver_method(&mut job.request),
            // libibverbs then falls back to the write commands.
            _ => Err(Errno::PROTONOSUPPORT),
        };
        self.step();
        self.report_status();
        result
    }

    /// Counts a command, other than a destroy, and fails it if `fail_call` has selected it.
    pub(crate) fn begin_call(&mut self) -> Result<()> {
        self.calls += 1;
        let chosen = self.settings.fail_call == 1;
        self.settings.fail_call = self.settings.fail_call.saturating_sub(1);
        self.failed_calls += u64::from(chosen);
        if chosen || self.is_dead { Err(Errno::IO) } else { Ok(()) }
    }

    /// Destroys an object, and says how many completion and asynchronous events were read for it.
    pub(crate) fn destroy(
        &mut self,
        handle: u32,
        is_kind: fn(&Object) -> bool,
    ) -> Result<[u32; 2]> {
        let (destroyed, subject, channel) = match self.objects.remove(handle, is_kind)? {
            Object::Cq(cq) => (self.card.destroy_cq(cq.number), cq.user_handle, cq.channel),
            Object::Qp(qp) => (self.card.destroy_qp(qp.number), qp.user_handle, None),
            Object::ReceiveQueue(number) => (self.card.destroy_qp(number), None, None),
            Object::QueueTable(_) | Object::RssQp(_) | Object::DeviceMemory { .. } => {
                (Ok(()), None, None)
            }
            Object::Region { key, .. } => (self.card.deregister(key), None, None),
            Object::Flow(rule, group) => {
                self.flow_groups.leave(group);
                (rule.map_or(Ok(()), |rule| self.card.destroy_rule(rule)), None, None)
            }
            Object::Uar(page) => {
                self.pages.free(page);
                (Ok(()), None, None)
            }
            Object::Domain | Object::AddressHandle | Object::Matcher(_) | Object::Umem(_) => {
                (Ok(()), None, None)
            }
        };
        destroyed.map_err(Error::errno)?;
        let channel = self.channels.iter_mut().find(|pipe| Some(pipe.inode) == channel);
        let pipes = [channel, self.async_events.as_mut()];
        Ok(pipes.map(|pipe| pipe.zip(subject).map_or(0, |(pipe, subject)| pipe.retract(subject))))
    }

    fn report_status(&mut self) {
        self.channels.retain(|channel| channel.is_open());
        let (counters, held) = (self.card.counters(), self.card.objects());
        let lag_port = self.objects.iter().find_map(|object| match object {
            Object::Qp(qp) => Some(qp.lag_port),
            _ => None,
        });
        let vector = self.objects.iter().find_map(|object| match object {
            Object::Cq(cq) => cq.channel.map(|_| cq.vector),
            _ => None,
        });
        let lines = [
            ("objects", (self.objects.count() + self.channels.len()) as u64),
            ("cqs", held.cqs as u64),
            ("qps", held.qps as u64),
            ("regions", held.regions as u64),
            ("rules", held.rules as u64),
            ("held", self.settings.hold.into()),
            ("held_rules", self.is_holding_rule.into()),
            ("calls", self.calls),
            ("failed_calls", self.failed_calls),
            ("violations", counters.violations + self.kernel_warnings),
            (
                "matchers",
                self.objects.iter().filter(|it| matches!(it, Object::Matcher(_))).count() as u64,
            ),
            (
                "striding_queues",
                self.objects.iter().filter(|it| matches!(it, Object::ReceiveQueue(_))).count()
                    as u64,
            ),
            ("device_memory_accesses", self.card.device_memory_accesses()),
            ("moderation_count", self.moderation[0].into()),
            ("moderation_micros", self.moderation[1].into()),
            ("flow_groups_built", self.flow_groups.built),
            ("completion_vector", vector.unwrap_or(0).into()),
            ("doorbells", counters.doorbells),
            ("blueflames", counters.blueflames),
            ("wqes", counters.wqes),
            ("lso_wqes", counters.lso_wqes),
            ("multi_packet_wqes", counters.multi_packet_wqes),
            ("frames_sent", counters.frames_sent),
            ("frames_received", counters.frames_received),
            ("requests_served", counters.requests_served),
            ("rate_changes", counters.rate_changes),
            ("rate", self.pacing.kilobits_per_second.into()),
            ("burst", self.pacing.burst.into()),
            ("typical_packet", self.pacing.typical_packet.into()),
            ("lag_port", lag_port.unwrap_or(0).into()),
        ];
        self.status.show(&self.identity.name, &lines);
    }

    fn tick(&mut self) {
        let full_check = self.ticks.is_multiple_of(TICKS_PER_FULL_CHECK);
        self.ticks += 1;
        self.read_control();
        self.card.maintain(full_check);
        if full_check {
            self.pages.refresh_clock_info(&self.card);
            self.report_status();
            if let Some(drops) = &mut self.drops
                && let Err(errno) = drops.publish(self.card.counters().out_of_buffer)
            {
                self.complaints.push(format!("cannot count dropped frames: {errno}"));
            }
        }
    }

    fn read_control(&mut self) {
        let new_lines = self.control.new_lines();
        if !new_lines.is_empty() {
            match self.settings.apply(&new_lines, &self.identity.name) {
                Ok(faults) => self.apply_controls(faults),
                Err(complaint) => self.complaints.push(complaint),
            }
        }
    }

    fn apply_controls(&mut self, faults: Vec<Fault>) {
        self.card.set_execution(match self.settings.late {
            _ if self.settings.hold => Execution::Held,
            Some(seed) => Execution::Late { seed },
            None => Execution::Prompt,
        });
        faults.into_iter().for_each(|fault| self.card.inject(fault));
    }

    /// Delivers the card's captured frames, completion events, asynchronous events and first
    /// violation.
    fn publish(&mut self) {
        if let Some(capture) = &self.capture
            && let Err(errno) = self.card.capture().iter().try_for_each(|frame| capture.add(frame))
        {
            self.complaints.push(format!("cannot write the capture file: {errno}"));
        }
        while let Some(number) = self.card.take_completion_event() {
            let Some((_, cq)) = self.objects.numbered_cq(number) else { continue };
            let channel = self.channels.iter_mut().find(|pipe| Some(pipe.inode) == cq.channel);
            channel.zip(cq.user_handle).into_iter().for_each(|(pipe, handle)| pipe.post(handle, 0));
        }
        while let Some(event) = self.card.take_event() {
            self.is_dead |= event == Event::DeviceFatal;
            if let (Some((subject, kind)), Some(pipe)) =
                (self.describe(event), &mut self.async_events)
            {
                pipe.post(subject, kind);
            }
        }
        if let Some(violation) = self.card.first_violation()
            && !std::mem::replace(&mut self.has_reported_violation, true)
        {
            self.complaints.push(format!("the card refused the driver's work: {violation}"));
        }
    }

    fn describe(&self, event: Event) -> Option<(u64, u32)> {
        const PORT: u64 = 1;
        Some(match event {
            Event::PortDown => (PORT, event_type::PORT_ERROR),
            Event::PortUp => (PORT, event_type::PORT_ACTIVE),
            Event::DeviceFatal => (0, event_type::DEVICE_FATAL),
            Event::CqError(number) => {
                (self.objects.numbered_cq(number)?.1.user_handle?, event_type::CQ_ERROR)
            }
            Event::QpFatal(number) => self.objects.iter().find_map(|object| match object {
                Object::Qp(qp) if qp.number == number => {
                    Some((qp.user_handle?, event_type::QP_FATAL))
                }
                _ => None,
            })?,
        })
    }
}

/// Creates a card on its interface. If that fails, creates an unconnected one and returns the
/// reason.
fn make_card(identity: &Identity, settings: &Settings) -> Result<(Card, Option<String>), Error> {
    let port = if identity.is_infiniband() {
        Err(std::io::Error::other("the port is InfiniBand"))
    } else {
        identity.open_port(settings.cable.as_deref()).and_then(|mut port| {
            if settings.card.first_fragments {
                port.copy_first_fragments()?;
            }
            Ok(port)
        })
    };
    Ok(match port {
        Ok(port) => (Card::new(settings.card, port)?, None),
        Err(error) => {
            let reason = format!("no raw packets on {}: {error}", identity.interface);
            (Card::new(settings.card, MemoryPort::pair(0)?.0)?, Some(reason))
        }
    })
}
