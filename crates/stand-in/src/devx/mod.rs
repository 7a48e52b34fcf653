//! The driver's own methods (`mlx5_user_ioctl_cmds.h`): doorbell pages, umem and firmware commands.

mod create;
mod fields;
mod modify;
mod query;

use fields::{Command, OPCODE, Reply, STATUS, SYNDROME};
use shunt_model::Card;
use shunt_sys::Errno;

use crate::Result;
use crate::context::Context;
use crate::control::Settings;
use crate::fabric::Fabric;
use crate::identity::Identity;
use crate::objects::{Object, Objects};
use crate::pages::Pages;
use crate::request::{DRIVER, Request};
use crate::verbs::matcher;

// Objects and their methods, counted from the driver's first number.
const GENERAL_COMMAND: (u16, u16) = (0, 0);
const QUERY_EVENT_QUEUE: (u16, u16) = (0, 2);
const CREATE_OBJECT: (u16, u16) = (1, 0);
const DESTROY_OBJECT: (u16, u16) = (1, 1);
const MODIFY_OBJECT: (u16, u16) = (1, 2);
const QUERY_OBJECT: (u16, u16) = (1, 3);
const REGISTER_UMEM: (u16, u16) = (2, 0);
const DEREGISTER_UMEM: (u16, u16) = (2, 1);
const CREATE_MATCHER: (u16, u16) = (3, 0);
const DESTROY_MATCHER: (u16, u16) = (3, 1);
const ALLOCATE_UAR: (u16, u16) = (8, 0);
const FREE_UAR: (u16, u16) = (8, 1);

/// A method's first attribute; the others follow in order.
const HANDLE: u16 = DRIVER;
/// The number of the only event queue.
const EVENT_QUEUE: u32 = 7;

/// The firmware's status for a command that it refuses, and the reason in words.
#[derive(Clone, Copy)]
struct Refusal(u8, &'static str);

const BAD_OPCODE: u8 = 0x02;
const BAD_PARAMETER: u8 = 0x03;
const BAD_RESOURCE: u8 = 0x05;
const BAD_STATE: u8 = 0x09;
const BAD_INPUT_LENGTH: u8 = 0x50;

fn demand(condition: bool, reason: &'static str) -> Result<(), Refusal> {
    if condition { Ok(()) } else { Err(Refusal(BAD_PARAMETER, reason)) }
}

impl From<shunt_model::Error> for Refusal {
    fn from(error: shunt_model::Error) -> Self {
        match error {
            shunt_model::Error::Invalid(reason) => Self(BAD_PARAMETER, reason),
            shunt_model::Error::Transition(..) => Self(BAD_STATE, "the QP is in the wrong state"),
            _ => Self(BAD_RESOURCE, "the card cannot do it"),
        }
    }
}

impl Context {
    pub(crate) fn driver_method(&mut self, request: &mut Request) -> Result<()> {
        let method = (request.object.wrapping_sub(DRIVER), request.method.wrapping_sub(DRIVER));
        let is_kind: fn(&Object) -> bool = match method {
            FREE_UAR => |it| matches!(it, Object::Uar(_)),
            DESTROY_MATCHER => |it| matches!(it, Object::Matcher(_)),
            DEREGISTER_UMEM => |it| matches!(it, Object::Umem(_)),
            DESTROY_OBJECT => |it| matches!(it, Object::Cq(_) | Object::Qp(_)),
            _ => return self.driver_set_up(method, request),
        };
        self.destroy(request.handle(HANDLE)?, is_kind).map(drop)
    }

    fn driver_set_up(&mut self, method: (u16, u16), request: &mut Request) -> Result<()> {
        self.begin_call()?;
        match method {
            ALLOCATE_UAR => self.allocate_uar(request),
            CREATE_MATCHER => matcher::create_matcher(self, request),
            _ if !self.is_devx => Err(Errno::INVAL),
            REGISTER_UMEM => {
                let memory = self.pin(request.input(HANDLE + 1), request.input(HANDLE + 2))?;
                let handle = self.objects.insert(Object::Umem(memory), &[]);
                request.set_handle(HANDLE, handle);
                request.output(HANDLE + 4, &handle);
                Ok(())
            }
            QUERY_EVENT_QUEUE if request.input::<u32>(DRIVER) != 0 => Err(Errno::INVAL),
            QUERY_EVENT_QUEUE => {
                request.output(DRIVER + 1, &EVENT_QUEUE);
                Ok(())
            }
            GENERAL_COMMAND => self.firmware().run(request, DRIVER, Firmware::query_card),
            CREATE_OBJECT => {
                let handle = self.firmware().run(request, HANDLE + 1, Firmware::create_object)?;
                request.set_handle(HANDLE, handle);
                Ok(())
            }
            MODIFY_OBJECT | QUERY_OBJECT => {
                let handle = request.handle(HANDLE)?;
                let qp = *self.objects.qp(handle)?;
                self.firmware().run(request, HANDLE + 1, |firmware, command, reply| match method {
                    MODIFY_OBJECT => firmware.modify_object(handle, qp, command),
                    _ => firmware.query_object(qp, command, reply),
                })
            }
            _ => Err(Errno::PROTONOSUPPORT),
        }
    }

    fn allocate_uar(&mut self, request: &mut Request) -> Result<()> {
        const WRITE_COMBINING: u64 = 0;
        let blueflame = request.input::<u64>(HANDLE + 1) == WRITE_COMBINING;
        if blueflame && !self.settings.card.blueflame {
            return Err(Errno::OPNOTSUPP);
        }
        let (page, offset) = self.pages.allocate(blueflame)?;
        request.set_handle(HANDLE, self.objects.insert(Object::Uar(page), &[]));
        request.output(HANDLE + 2, &offset);
        request.output(HANDLE + 3, &(rustix::param::page_size() as u32));
        request.output(HANDLE + 4, &page);
        Ok(())
    }

    fn firmware(&mut self) -> Firmware<'_> {
        let Self { card, objects, fabric, complaints, pages, settings, identity, .. } = self;
        Firmware { card, objects, fabric, complaints, pages, settings, identity }
    }
}

/// The card's firmware, for the length of one command. It has no access to the kernel's side of the
/// context, such as its event channels.
struct Firmware<'a> {
    card: &'a mut Card,
    objects: &'a mut Objects,
    fabric: &'a mut Fabric,
    complaints: &'a mut Vec<String>,
    pages: &'a Pages,
    settings: &'a Settings,
    identity: &'a Identity,
}

impl Firmware<'_> {
    /// Runs the command in attribute `input`, and puts its reply in the next attribute.
    fn run<T>(
        &mut self,
        request: &mut Request,
        input: u16,
        run: impl FnOnce(&mut Self, Command<'_>, &mut Reply) -> Result<T, Refusal>,
    ) -> Result<T> {
        const HEADER_LEN: usize = 16;
        let (command, room) = (Command(request.bytes(input)), request.room(input + 1));
        if command.0.len().min(room) < HEADER_LEN {
            return Err(Errno::INVAL);
        }
        let mut reply = Reply(vec![0; room]);
        let result = run(self, command, &mut reply).map_err(|Refusal(status, reason)| {
            let opcode = command.get(OPCODE);
            self.complaints.push(format!("firmware command {opcode:#x} refused: {reason}"));
            reply.set(STATUS, status.into());
            // A card's syndrome identifies the check that failed.
            reply.set(
                SYNDROME,
                reason.bytes().fold(0, |sum: u32, byte| sum.rotate_left(5) ^ u32::from(byte)),
            );
            Errno::REMOTEIO
        });
        request.output(input + 1, &reply.0[..]);
        result
    }
}
