//! The card's own memory (`handle_alloc_dm_memic` and `mlx5_ib_reg_dm_mr` in Linux).

use shunt_model::{Access, Error};
use shunt_sys::{Errno, Result};

use crate::context::Context;
use crate::objects::Object;
use crate::request::{DRIVER, Request};

const HANDLE: u16 = 0;

pub(crate) fn allocate_device_memory(context: &mut Context, request: &mut Request) -> Result<()> {
    const LENGTH: u16 = 1;
    const UNIT: usize = 64;
    context.begin_call()?;
    let (len, page) = (
        (request.input::<u64>(LENGTH) as usize).next_multiple_of(UNIT),
        rustix::param::page_size(),
    );
    let ends = context.objects.iter().map(|object| match object {
        Object::DeviceMemory { offset, len } => offset + len,
        _ => 0,
    });
    let offset = ends.max().unwrap_or(0).next_multiple_of(page);
    if len == 0 {
        return Err(Errno::INVAL);
    } else if context.settings.device_memory_taken || offset + len > context.settings.device_memory
    {
        return Err(Errno::NOMEM);
    }
    request.set_handle(HANDLE, context.objects.insert(Object::DeviceMemory { offset, len }, &[]));
    request.output(DRIVER, &0_u64);
    request.output(DRIVER + 1, &((offset / page) as u16));
    Ok(())
}

pub(crate) fn free_device_memory(context: &mut Context, request: &Request) -> Result<()> {
    context
        .destroy(request.handle(HANDLE)?, |it| matches!(it, Object::DeviceMemory { .. }))
        .map(drop)
}

pub(crate) fn register_device_memory(context: &mut Context, request: &mut Request) -> Result<()> {
    const ZERO_BASED: u32 = 1 << 5;
    let [start, length, domain, access, memory, local_key, remote_key] = [1, 2, 3, 4, 5, 6, 7];
    context.begin_call()?;
    let uses = [request.handle(domain)?, request.handle(memory)?];
    let Some(Object::DeviceMemory { offset, len }) = context.objects.get(uses[1]) else {
        return Err(Errno::INVAL);
    };
    let [start, length] = [start, length].map(|it| request.input::<u64>(it) as usize);
    let access: u32 = request.input(access);
    if access & ZERO_BASED == 0 || start.saturating_add(length) > len {
        return Err(Errno::INVAL);
    }
    let (domain, memory) =
        (context.objects.domain(uses[0])?, context.pages.device_memory(offset + start, length));
    // SAFETY: the pages last as long as the card.
    let key = unsafe { context.card.register_in(domain, memory, 0, Access(access)) }
        .map_err(Error::errno)?;
    // It pins none of the host's memory.
    request.set_handle(HANDLE, context.objects.insert(Object::Region { key, len: 0 }, &uses));
    [local_key, remote_key].into_iter().for_each(|attribute| request.output(attribute, &key));
    Ok(())
}
