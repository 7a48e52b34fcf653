//! A striding receive queue, and the table and the QP through which rules reach it (`create_rq` and
//! `create_rss_raw_qp_tir` in Linux). The model has no other kind of work queue, and no hashing.

use shunt_model::{Error, QpState, StridingLayout};
use shunt_sys::{Errno, Result};

use super::{CORE_OUT, DRIVER_IN, core_input};
use crate::abi::{CreateQp, CreateWq, DriverCreateRssQp, DriverCreateWq, QpCreated};
use crate::context::Context;
use crate::mailbox::Job;
use crate::objects::Object;
use crate::request::Request;

pub(super) fn create_receive_queue(context: &mut Context, request: &mut Request) -> Result<()> {
    const STRIDING: u32 = 1;
    const RESPONSE_LEN: u32 = 24;
    let (asked, driver): (CreateWq, DriverCreateWq) =
        (core_input(request), request.input(DRIVER_IN));
    let is_plain = asked.kind | asked.flags | driver.flags | driver.two_byte_shift == 0;
    if driver.comp_mask != STRIDING || !is_plain || !context.settings.striding {
        return Err(Errno::OPNOTSUPP);
    } else if context.settings.refuse_striding {
        return Err(Errno::NOMEM);
    }
    let DriverCreateWq { wqes, log_stride, log_strides, .. } = driver;
    let wqe_size = 1 << driver.log_wqe_size.min(15);
    let (buffer, record) =
        (context.queue(driver.buffer, wqes, wqe_size)?, context.queue(driver.record, 2, 4)?.cast());
    let layout = StridingLayout { buffer, record, wqes, wqe_size, log_stride, log_strides };
    let (domain, cq) =
        (context.objects.domain(asked.domain)?, context.objects.cq(asked.cq)?.number);
    // SAFETY: the memory is mapped, and libmlx5 frees it only after destroying the queue.
    let number =
        unsafe { context.card.attach_striding_queue(&layout, domain, cq) }.map_err(Error::errno)?;
    let handle = context.objects.insert(Object::ReceiveQueue(number), &[asked.domain, asked.cq]);
    request.output(CORE_OUT, &[0, RESPONSE_LEN, handle, wqes, asked.segments, number]);
    Ok(())
}

pub(super) fn modify_receive_queue(context: &mut Context, request: &Request) -> Result<()> {
    const STATE: u32 = 1;
    let [mask, handle, state] = core_input::<[u32; 3]>(request);
    let (Some(Object::ReceiveQueue(number)), STATE) = (context.objects.get(handle), mask) else {
        return Err(Errno::INVAL);
    };
    // The kernel names the state that it believes the queue to be leaving.
    let has_failed = context.card.failed_halves(number).is_some_and(|it| it.receive && !it.send);
    let steps: &[_] = match state {
        _ if has_failed => return Err(Errno::INVAL),
        0 => &[QpState::Reset],
        1 => &[QpState::Init, QpState::ReadyToReceive],
        2 => &[QpState::Error],
        _ => return Err(Errno::INVAL),
    };
    steps.iter().try_for_each(|&step| context.card.modify_qp(number, step)).map_err(Error::errno)
}

pub(super) fn create_queue_table(context: &mut Context, request: &mut Request) -> Result<()> {
    const RESPONSE_LEN: u32 = 16;
    let [_, log_size, queue] = core_input::<[u32; 3]>(request);
    let (Some(Object::ReceiveQueue(number)), 0) = (context.objects.get(queue), log_size) else {
        return Err(Errno::OPNOTSUPP);
    };
    let handle = context.objects.insert(Object::QueueTable(number), &[queue]);
    request.output(CORE_OUT, &[0, RESPONSE_LEN, handle, handle]);
    Ok(())
}

pub(super) fn create_rss_qp(context: &mut Context, job: &mut Job) -> Result<()> {
    const HAS_TABLE: u32 = 1;
    const RAW_PACKET: u8 = 8;
    const TOEPLITZ: (u8, u8) = (1, 40);
    let (asked, hash): (CreateQp, DriverCreateRssQp) =
        (core_input(&job.request), job.request.input(DRIVER_IN));
    context.objects.domain(asked.domain)?;
    let Some(Object::QueueTable(number)) = context.objects.get(asked.indirection_table) else {
        return Err(Errno::INVAL);
    };
    if !job.may_use_raw_packets {
        return Err(Errno::PERM);
    } else if (hash.function, hash.key_len) != TOEPLITZ || asked.limits != [0; 5] {
        return Err(Errno::INVAL);
    } else if (asked.comp_mask, asked.qp_type, hash.hashed_fields) != (HAS_TABLE, RAW_PACKET, 0) {
        return Err(Errno::OPNOTSUPP);
    }
    let handle =
        context.objects.insert(Object::RssQp(number), &[asked.domain, asked.indirection_table]);
    let len = size_of::<QpCreated>() as u32;
    job.request.output(CORE_OUT, &QpCreated { handle, len, ..Default::default() });
    Ok(())
}
