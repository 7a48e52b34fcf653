//! A slow device's commands, which wait here for a thread that can afford to give them.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::sync::Arc;

use foldhash::fast::RandomState;
use shunt_device::{Commands, Delivery, FlowKey};
use shunt_sys::Lock;

use crate::Region;

/// How far the device has got with a flow's commands. A greater state hides a lesser one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum RuleState {
    /// All have been carried out.
    Settled,
    /// The rule that was asked for last could not be made.
    Refused,
    /// Some have yet to be.
    Pending,
}

pub(crate) enum Command {
    Steer(FlowKey, Delivery, u32),
    Unsteer(FlowKey),
    Register(Arc<Region>),
    Deregister(Arc<Region>),
}

impl Command {
    fn flow(&self) -> Option<FlowKey> {
        match *self {
            Self::Steer(flow, ..) | Self::Unsteer(flow) => Some(flow),
            Self::Register(_) | Self::Deregister(_) => None,
        }
    }

    /// Returns false for a rule that the device has refused.
    pub(crate) fn run(self, device: &mut dyn Commands) -> bool {
        match self {
            Self::Steer(flow, delivery, tag) => {
                let complain = |error: &_| tracing::debug!(?flow, %error, "cannot add a flow rule");
                return device.steer(&flow, delivery, tag).inspect_err(complain).is_ok();
            }
            Self::Unsteer(flow) => crate::groups::remove_rule(device, &flow),
            Self::Register(region) => region.register(device),
            Self::Deregister(region) => region.deregister(device),
        }
        true
    }
}

/// The commands that a ring's device has yet to carry out. Any thread may have it do so, while
/// another uses the ring. The commands for one flow keep their order.
#[derive(Clone)]
pub struct CommandQueue(Arc<Shared>);

struct Shared {
    /// Locked for the length of each command. It is gone once the ring has closed.
    device: Lock<Option<Box<dyn Commands>>>,
    /// Never locked during a command.
    state: Lock<State>,
}

#[derive(Default)]
struct State {
    waiting: VecDeque<Command>,
    /// For each flow that has any, the commands that are waiting or under way.
    pending: HashMap<FlowKey, u32, RandomState>,
    refused: Vec<FlowKey>,
}

impl CommandQueue {
    pub(crate) fn new(device: Box<dyn Commands>) -> Self {
        Self(Arc::new(Shared { device: Lock::new(Some(device)), state: Lock::default() }))
    }

    pub(crate) fn push(&self, command: Command) {
        let mut state = self.0.state.lock();
        command.flow().inspect(|&flow| *state.pending.entry(flow).or_default() += 1);
        state.waiting.push_back(command);
    }

    pub(crate) fn state_of(&self, flow: &FlowKey) -> RuleState {
        match &*self.0.state.lock() {
            state if state.pending.contains_key(flow) => RuleState::Pending,
            state if state.refused.contains(flow) => RuleState::Refused,
            _ => RuleState::Settled,
        }
    }

    /// Whether no command is waiting.
    pub fn is_empty(&self) -> bool {
        self.0.state.lock().waiting.is_empty()
    }

    /// How many flows have commands that are waiting or under way.
    pub fn pending_flows(&self) -> usize {
        self.0.state.lock().pending.len()
    }

    /// Carries out the oldest command. Returns false if there was none.
    pub fn run_next(&self) -> bool {
        self.run_first(|_| true)
    }

    /// Returns once the commands for `flow` have been carried out, by this thread or another.
    pub fn run_for(&self, flow: &FlowKey) {
        while self.state_of(flow) == RuleState::Pending
            && self.run_first(|command| command.flow() == Some(*flow))
        {}
    }

    fn run_first(&self, is_chosen: impl Fn(&Command) -> bool) -> bool {
        let mut device = self.0.device.lock_in_turn();
        let command = {
            let waiting = &mut self.0.state.lock().waiting;
            waiting.iter().position(is_chosen).and_then(|index| waiting.remove(index))
        };
        let (Some(device), Some(command)) = (device.as_deref_mut(), command) else { return false };
        let flow = command.flow();
        let is_accepted = command.run(device);
        let Some(flow) = flow else { return true };
        let State { pending, refused, .. } = &mut *self.0.state.lock();
        refused.retain(|other| *other != flow);
        refused.extend((!is_accepted).then_some(flow));
        if let Some(count @ 2..) = pending.remove(&flow) {
            pending.insert(flow, count - 1);
        }
        true
    }

    /// Lets go of the device, once any command that is under way has ended.
    pub(crate) fn close(&self) {
        *self.0.device.lock() = None;
    }
}

impl PartialEq for CommandQueue {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

/// A rule that is asked for here cannot fail yet. Its [`RuleState`] tells later.
impl Commands for CommandQueue {
    fn steer(&mut self, flow: &FlowKey, delivery: Delivery, tag: u32) -> io::Result<()> {
        self.push(Command::Steer(*flow, delivery, tag));
        Ok(())
    }

    fn unsteer(&mut self, flow: &FlowKey) -> io::Result<()> {
        self.push(Command::Unsteer(*flow));
        Ok(())
    }
}
