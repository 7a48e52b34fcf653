//! The write commands of `ib_user_verbs.h`, which arrive wrapped in `UVERBS_METHOD_INVOKE_WRITE`.

mod device;
pub(crate) mod device_memory;
mod flow;
pub(crate) mod matcher;
mod memory;
mod queues;
mod states;
mod striding;

use std::os::fd::RawFd;

use shunt_sys::{Errno, HiddenFd, Result};
use zerocopy::{FromBytes, IntoBytes};

use self::device::Description;
pub(crate) use self::flow::{FlowGroup, FlowGroups};
pub(crate) use self::matcher::Matcher;
pub(crate) use self::states::state_number;
use crate::abi::{CreateCq, CreateQp};
use crate::context::Context;
use crate::events::EventPipe;
use crate::mailbox::Job;
use crate::objects::Object;
use crate::request::{DRIVER, Request, zero_extended};

const CORE_IN: u16 = 0;
const CORE_OUT: u16 = 1;
const COMMAND: u16 = 2;
const DRIVER_IN: u16 = DRIVER;
const DRIVER_OUT: u16 = DRIVER + 1;
const EXTENDED: u32 = 1 << 31;

const GET_CONTEXT: u32 = 0;
const QUERY_DEVICE: u32 = 1;
const QUERY_PORT: u32 = 2;
const ALLOC_PD: u32 = 3;
const DEALLOC_PD: u32 = 4;
const CREATE_AH: u32 = 5;
const DESTROY_AH: u32 = 8;
const REG_MR: u32 = 9;
const DEREG_MR: u32 = 13;
const CREATE_COMP_CHANNEL: u32 = 17;
const CREATE_CQ: u32 = 18;
const DESTROY_CQ: u32 = 20;
const CREATE_QP: u32 = 24;
const QUERY_QP: u32 = 25;
const MODIFY_QP: u32 = 26;
const DESTROY_QP: u32 = 27;
const ATTACH_MCAST: u32 = 30;
const DETACH_MCAST: u32 = 31;
const CREATE_FLOW: u32 = 50;
const DESTROY_FLOW: u32 = 51;
const CREATE_WQ: u32 = 52;
const MODIFY_WQ: u32 = 53;
const DESTROY_WQ: u32 = 54;
const CREATE_RWQ_IND_TBL: u32 = 55;
const DESTROY_RWQ_IND_TBL: u32 = 56;
const MODIFY_CQ: u32 = 57;

/// Whether the command gives the program a new event descriptor.
pub(crate) fn creates_event_fd(request: &Request) -> bool {
    matches!(command(request), Some(GET_CONTEXT | CREATE_COMP_CHANNEL))
}

/// The completion channel that the command names.
pub(crate) fn named_channel(request: &Request) -> Option<RawFd> {
    let channel = (command(request)? == CREATE_CQ).then(|| core_input::<CreateCq>(request).channel);
    channel.filter(|fd| *fd >= 0)
}

fn command(request: &Request) -> Option<u32> {
    ((request.object, request.method) == (0, 0)).then(|| request.input::<u32>(COMMAND) & !EXTENDED)
}

/// Reads the command's input structure. A classic command that has a response starts with a
/// pointer, which is skipped.
fn core_input<T: FromBytes + IntoBytes>(request: &Request) -> T {
    let has_pointer = request.input::<u32>(COMMAND) & EXTENDED == 0 && request.room(CORE_OUT) != 0;
    zero_extended(request.bytes(CORE_IN).get(if has_pointer { 8 } else { 0 }..).unwrap_or_default())
}

impl Context {
    pub(crate) fn write_command(&mut self, job: &mut Job, pipe: Option<HiddenFd>) -> Result<()> {
        let request = &mut job.request;
        let command = command(request).ok_or(Errno::INVAL)?;
        let [first, second] = core_input::<[u32; 2]>(request);
        if matches!(command, CREATE_FLOW | DESTROY_FLOW) {
            flow::hold_rule(self)?;
        }
        let events = match command {
            // libibverbs tests for this ioctl by sending a query that has no room for the answer.
            QUERY_DEVICE if request.room(CORE_OUT) == 0 => return Err(Errno::NOSPC),
            DEALLOC_PD => self.destroy(first, |it| matches!(it, Object::Domain))?,
            DESTROY_AH => self.destroy(first, |it| matches!(it, Object::AddressHandle))?,
            DEREG_MR => self.destroy(first, |it| matches!(it, Object::Region { .. }))?,
            DESTROY_CQ => self.destroy(first, |it| matches!(it, Object::Cq(_)))?,
            DESTROY_QP => {
                [self.destroy(first, |it| matches!(it, Object::Qp(_) | Object::RssQp(_)))?[1], 0]
            }
            DESTROY_WQ => self.destroy(second, |it| matches!(it, Object::ReceiveQueue(_)))?,
            DESTROY_RWQ_IND_TBL => {
                self.destroy(second, |it| matches!(it, Object::QueueTable(_)))?
            }
            DESTROY_FLOW => self.destroy(second, |it| matches!(it, Object::Flow(..)))?,
            DETACH_MCAST => return self.set_membership(request, false),
            _ => return self.set_up(command, job, pipe),
        };
        request.output(CORE_OUT, &events);
        Ok(())
    }

    fn set_up(&mut self, command: u32, job: &mut Job, pipe: Option<HiddenFd>) -> Result<()> {
        self.begin_call()?;
        let events = |words| EventPipe::new(pipe.ok_or(Errno::MFILE)?, words);
        match command {
            GET_CONTEXT => {
                let events = events(2)?;
                if self.async_events.is_some() {
                    return Err(Errno::INVAL);
                }
                self.is_devx = Description::of(self).get_context(job)?;
                self.async_events = Some(events);
                Ok(())
            }
            QUERY_DEVICE => Description::of(self).query_device(&mut job.request),
            QUERY_PORT => Description::of(self).query_port(&mut job.request),
            ALLOC_PD => self.allocate_domain(&mut job.request),
            REG_MR => self.register_memory(&mut job.request),
            CREATE_AH => self.create_address_handle(&mut job.request),
            CREATE_COMP_CHANNEL => {
                self.channels.push(events(1)?);
                job.request.output(CORE_OUT, &job.new_fd);
                Ok(())
            }
            CREATE_CQ => self.create_cq(job),
            MODIFY_CQ => self.moderate_cq(&job.request),
            CREATE_WQ => striding::create_receive_queue(self, &mut job.request),
            MODIFY_WQ => striding::modify_receive_queue(self, &job.request),
            CREATE_RWQ_IND_TBL => striding::create_queue_table(self, &mut job.request),
            CREATE_QP if core_input::<CreateQp>(&job.request).comp_mask != 0 => {
                striding::create_rss_qp(self, job)
            }
            CREATE_QP => self.create_qp(job),
            QUERY_QP => self.query_qp(&mut job.request),
            MODIFY_QP => self.modify_qp(&mut job.request),
            ATTACH_MCAST => self.set_membership(&job.request, true),
            CREATE_FLOW => flow::create_flow(self, job),
            _ => Err(Errno::OPNOTSUPP),
        }
    }
}
