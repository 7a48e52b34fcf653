//! Loading libibverbs and libmlx5.
//!
//! Symbols are asked for by version, because older ones with other layouts share their names.
//! Neither library is ever unloaded: providers register themselves with libibverbs for good.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};

use crate::ffi::*;
use crate::{Error, Result};

macro_rules! library {
    ($table:ident from $file:literal {
        $($version:literal fn $name:ident($($argument:ty),*) $(-> $result:ty)?;)*
    }) => {
        #[derive(Debug)]
        pub(crate) struct $table {
            $(pub(crate) $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl $table {
            pub(crate) fn load() -> Result<Self> {
                let library = open($file)?;
                Ok(Self {$(
                    // SAFETY: this version of the symbol is a function with this signature.
                    $name: unsafe { symbol(library, concat!(stringify!($name), "\0"), $version) }?,
                )*})
            }
        }
    };
}

library!(Verbs from c"libibverbs.so.1" {
    c"IBVERBS_1.1" fn ibv_fork_init() -> c_int;
    c"IBVERBS_1.1" fn ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
    c"IBVERBS_1.1" fn ibv_free_device_list(*mut *mut ibv_device);
    c"IBVERBS_1.1" fn ibv_open_device(*mut ibv_device) -> *mut ibv_context;
    c"IBVERBS_1.1" fn ibv_close_device(*mut ibv_context) -> c_int;
    c"IBVERBS_1.1" fn ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
    c"IBVERBS_1.1" fn ibv_get_async_event(*mut ibv_context, *mut ibv_async_event) -> c_int;
    c"IBVERBS_1.1" fn ibv_ack_async_event(*mut ibv_async_event);
    c"IBVERBS_1.1" fn ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
    c"IBVERBS_1.1" fn ibv_dealloc_pd(*mut ibv_pd) -> c_int;
    c"IBVERBS_1.1" fn ibv_reg_mr(*mut ibv_pd, *mut c_void, usize, c_int) -> *mut ibv_mr;
    c"IBVERBS_1.1" fn ibv_dereg_mr(*mut ibv_mr) -> c_int;
    c"IBVERBS_1.1" fn ibv_create_ah(*mut ibv_pd, *mut ibv_ah_attr) -> *mut ibv_ah;
    c"IBVERBS_1.1" fn ibv_destroy_ah(*mut ibv_ah) -> c_int;
    c"IBVERBS_1.0" fn ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
    c"IBVERBS_1.0" fn ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
    c"IBVERBS_1.1" fn ibv_create_cq(
        *mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int
    ) -> *mut ibv_cq;
    c"IBVERBS_1.1" fn ibv_destroy_cq(*mut ibv_cq) -> c_int;
    c"IBVERBS_1.1" fn ibv_get_cq_event(
        *mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void
    ) -> c_int;
    c"IBVERBS_1.1" fn ibv_ack_cq_events(*mut ibv_cq, c_uint);
    c"IBVERBS_1.1" fn ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr_ex) -> *mut ibv_qp;
    c"IBVERBS_1.1" fn ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
    c"IBVERBS_1.1" fn ibv_query_qp(
        *mut ibv_qp, *mut ibv_qp_attr, c_int, *mut ibv_qp_init_attr_ex
    ) -> c_int;
    c"IBVERBS_1.1" fn ibv_destroy_qp(*mut ibv_qp) -> c_int;
    c"IBVERBS_1.1" fn ibv_wc_status_str(u32) -> *const c_char;
});

library!(Mlx5 from c"libmlx5.so.1" {
    c"MLX5_1.8" fn mlx5dv_is_supported(*mut ibv_device) -> bool;
    c"MLX5_1.0" fn mlx5dv_query_device(*mut ibv_context, *mut mlx5dv_context) -> c_int;
    c"MLX5_1.6" fn mlx5dv_create_flow_matcher(
        *mut ibv_context, *mut mlx5dv_flow_matcher_attr
    ) -> *mut mlx5dv_flow_matcher;
    c"MLX5_1.6" fn mlx5dv_destroy_flow_matcher(*mut mlx5dv_flow_matcher) -> c_int;
    c"MLX5_1.6" fn mlx5dv_create_flow(
        *mut mlx5dv_flow_matcher, *mut MatchParameters, usize, *mut mlx5dv_flow_action_attr
    ) -> *mut ibv_flow;
    c"MLX5_1.3" fn mlx5dv_create_wq(
        *mut ibv_context, *mut ibv_wq_init_attr, *mut mlx5dv_wq_init_attr
    ) -> *mut ibv_wq;
    c"MLX5_1.2" fn mlx5dv_init_obj(*mut mlx5dv_obj, u64) -> c_int;
    c"MLX5_1.4" fn mlx5dv_get_clock_info(*mut ibv_context, *mut mlx5dv_clock_info) -> c_int;
});

// Loaded separately, because rdma-core before release 30 lacks them.
library!(Lag from c"libmlx5.so.1" {
    c"MLX5_1.14" fn mlx5dv_query_qp_lag_port(*mut ibv_qp, *mut u8, *mut u8) -> c_int;
    c"MLX5_1.14" fn mlx5dv_modify_qp_lag_port(*mut ibv_qp, u8) -> c_int;
});

library!(Commands from c"libmlx5.so.1" {
    c"MLX5_1.7" fn mlx5dv_open_device(*mut ibv_device, *mut mlx5dv_context_attr) -> *mut ibv_context;
    c"MLX5_1.7" fn mlx5dv_devx_query_eqn(*mut ibv_context, u32, *mut u32) -> c_int;
    c"MLX5_1.7" fn mlx5dv_devx_general_cmd(
        *mut ibv_context, *const u8, usize, *mut u8, usize
    ) -> c_int;
    c"MLX5_1.7" fn mlx5dv_devx_obj_create(
        *mut ibv_context, *const u8, usize, *mut u8, usize
    ) -> *mut mlx5dv_devx_obj;
    c"MLX5_1.7" fn mlx5dv_devx_obj_modify(
        *mut mlx5dv_devx_obj, *const u8, usize, *mut u8, usize
    ) -> c_int;
    c"MLX5_1.7" fn mlx5dv_devx_obj_destroy(*mut mlx5dv_devx_obj) -> c_int;
    c"MLX5_1.7" fn mlx5dv_devx_umem_reg(
        *mut ibv_context, *mut u8, usize, c_int
    ) -> *mut mlx5dv_devx_umem;
    c"MLX5_1.7" fn mlx5dv_devx_umem_dereg(*mut mlx5dv_devx_umem) -> c_int;
    c"MLX5_1.7" fn mlx5dv_devx_alloc_uar(*mut ibv_context, u32) -> *mut mlx5dv_devx_uar;
    c"MLX5_1.7" fn mlx5dv_devx_free_uar(*mut mlx5dv_devx_uar);
});

fn open(file: &CStr) -> Result<*mut c_void> {
    // SAFETY: the name is a C string, and rdma-core's initialisers only register providers.
    let library = unsafe { libc::dlopen(file.as_ptr(), libc::RTLD_NOW | libc::RTLD_NODELETE) };
    if library.is_null() { Err(loader_error()) } else { Ok(library) }
}

/// # Safety
/// `library` is open, `name` ends in a zero byte, and `F` is the symbol's function pointer type.
unsafe fn symbol<F>(library: *mut c_void, name: &str, version: &CStr) -> Result<F> {
    // SAFETY: this function's contract.
    unsafe {
        let address = libc::dlvsym(library, name.as_ptr().cast(), version.as_ptr());
        if address.is_null() { Err(loader_error()) } else { Ok(std::mem::transmute_copy(&address)) }
    }
}

fn loader_error() -> Error {
    // SAFETY: the message, if any, is a C string that lasts until this thread next calls the loader.
    let message = unsafe { libc::dlerror().as_ref().map(|start| CStr::from_ptr(start)) };
    Error::NotInstalled(message.unwrap_or(c"the loader failed").to_string_lossy().into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_symbol_exists_at_its_version() {
        Verbs::load().unwrap();
        Mlx5::load().unwrap();
        Lag::load().unwrap();
        Commands::load().unwrap();
    }

    #[test]
    fn a_missing_library_is_named_with_its_cure() {
        let message = open(c"libshunt-absent.so").unwrap_err().to_string();
        assert!(message.starts_with("libshunt-absent.so") && message.contains("install rdma-core"));
    }
}
