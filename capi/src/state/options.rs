//! What a posting call was asked for, beyond its arguments.

use std::mem::transmute;
use std::ptr;

use ucp::Delivery;
use ucp::raw::RawOperations;

use super::callback::Callback;
use super::datatype::{BYTES, Data};
use super::gpu::MemoryType;
use super::request::Request;
use crate::abi::*;
use crate::status::{Failure, Result, invalid, unsupported};

/// A `ucp_request_param_t`, or what a legacy call implies.
#[derive(Clone, Copy)]
pub(crate) struct Options {
    /// The `UCP_OP_ATTR_FLAG_` bits matter; each field below has its default. That of the memory type means the host.
    mask: u32,
    pub flags: u32,
    pub datatype: u64,
    pub external: Option<Request>,
    pub callback: Callback,
    pub user_data: Opaque,
    /// Where a receive that finishes at once reports its tag and length, or its length alone.
    pub recv_info: Opaque,
}

/// What few calls ask for. It needs checking, and keeps them off the fast paths.
const RARE: u32 = UCP_OP_ATTR_FIELD_MEMORY_TYPE | UCP_OP_ATTR_FIELD_REMOTE_DATATYPE | UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL;
/// Set by no caller: the operation gets no request, and is left to a flush.
const IMPLICIT: u32 = 1 << 31;

impl Options {
    pub(crate) const PLAIN: Self = Self {
        mask: 0,
        flags: 0,
        datatype: BYTES,
        external: None,
        callback: Callback::None,
        user_data: ptr::null_mut(),
        recv_info: ptr::null_mut(),
    };
    pub(crate) const IMPLICIT: Self = Self { mask: IMPLICIT, ..Self::PLAIN };

    /// `wrap` is the [`Callback`] variant for the member of the union that this call uses. The client's
    /// `api_minor` comes by reference, so that the common case does not load it.
    ///
    /// # Safety
    /// `param` is valid as the C contract says, and `F` is that member's function pointer type.
    #[inline(always)]
    pub(crate) unsafe fn read<F>(
        api_minor: &u32,
        param: *const ucp_request_param_t,
        wrap: fn(F) -> Callback,
    ) -> Result<Self> {
        // SAFETY: the caller's promise; the field is read only if its bit is set.
        unsafe {
            let mut mask = (*param).op_attr_mask;
            if mask & RARE != 0 {
                let memory_type = (mask & UCP_OP_ATTR_FIELD_MEMORY_TYPE != 0).then(|| (*param).memory_type);
                mask = check_rare_fields(*api_minor, mask, memory_type)?;
            }
            Ok(Self::read_unchecked(param, mask, wrap))
        }
    }

    /// [`read`](Self::read), unless there is something to check.
    ///
    /// # Safety
    /// As for `read`.
    #[inline(always)]
    pub(crate) unsafe fn read_common<F>(param: *const ucp_request_param_t, wrap: fn(F) -> Callback) -> Option<Self> {
        // SAFETY: the caller's promise.
        unsafe {
            let mask = (*param).op_attr_mask;
            if mask & RARE == 0 { Some(Self::read_unchecked(param, mask, wrap)) } else { None }
        }
    }

    /// What [`read_common`](Self::read_common) has given. To keep that across the engine's work would take the stack.
    ///
    /// # Safety
    /// As for `read`.
    #[inline(always)]
    pub(crate) unsafe fn read_again<F>(param: *const ucp_request_param_t, wrap: fn(F) -> Callback) -> Self {
        // SAFETY: the caller's promise.
        unsafe { Self::read_unchecked(param, (*param).op_attr_mask, wrap) }
    }

    /// # Safety
    /// As for `read`.
    #[inline(always)]
    unsafe fn read_unchecked<F>(param: *const ucp_request_param_t, mask: u32, wrap: fn(F) -> Callback) -> Self {
        // SAFETY: the caller's promise; each field is read only if its bit is set.
        unsafe {
            let mask = mask & !IMPLICIT;
            macro_rules! field {
                ($name:ident if $bit:ident else $default:expr) => {
                    if mask & $bit != 0 { (*param).$name } else { $default }
                };
            }
            let callback = field!(cb if UCP_OP_ATTR_FIELD_CALLBACK else ptr::null_mut());
            Self {
                mask,
                flags: field!(flags if UCP_OP_ATTR_FIELD_FLAGS else 0),
                datatype: field!(datatype if UCP_OP_ATTR_FIELD_DATATYPE else BYTES),
                external: transmute::<Opaque, Option<Request>>(
                    field!(request if UCP_OP_ATTR_FIELD_REQUEST else ptr::null_mut()),
                ),
                callback: if callback.is_null() { Callback::None } else { wrap(std::mem::transmute_copy(&callback)) },
                user_data: field!(user_data if UCP_OP_ATTR_FIELD_USER_DATA else ptr::null_mut()),
                recv_info: field!(recv_info if UCP_OP_ATTR_FIELD_RECV_INFO else ptr::null_mut()),
            }
        }
    }

    /// The datatype of a send that, if it finishes at once, needs nothing else of `param`.
    ///
    /// # Safety
    /// `param` is valid as the C contract says.
    #[inline]
    pub(crate) unsafe fn plain_datatype(param: *const ucp_request_param_t) -> Option<u64> {
        // SAFETY: the caller's promise; the field is read only if its bit is set.
        unsafe {
            let mask = (*param).op_attr_mask;
            (mask & (RARE | UCP_OP_ATTR_FLAG_NO_IMM_CMPL) == 0)
                .then(|| if mask & UCP_OP_ATTR_FIELD_DATATYPE != 0 { (*param).datatype } else { BYTES })
        }
    }

    /// # Safety
    /// `param` is valid as the C contract says.
    #[inline]
    pub(crate) unsafe fn flags(param: *const ucp_request_param_t) -> u32 {
        // SAFETY: the caller's promise; the field is read only if its bit is set.
        unsafe { if (*param).op_attr_mask & UCP_OP_ATTR_FIELD_FLAGS != 0 { (*param).flags } else { 0 } }
    }

    #[inline]
    pub(crate) fn legacy<F>(datatype: u64, flags: u32, callback: Option<F>, wrap: fn(F) -> Callback) -> Self {
        Self { datatype, flags, callback: callback.map_or(Callback::None, wrap), ..Self::PLAIN }
    }

    #[inline]
    pub(crate) fn external(datatype: u64, request: Request) -> Self {
        Self { mask: UCP_OP_ATTR_FLAG_FAST_CMPL, datatype, external: Some(request), ..Self::PLAIN }
    }

    /// The call's buffer.
    ///
    /// # Safety
    /// As for [`Data::new`].
    #[inline(always)]
    pub(crate) unsafe fn data(&self, start: *const std::ffi::c_void, count: usize) -> Data {
        // SAFETY: the caller's promise.
        unsafe { Data::located(start, count, self.datatype, self.mask & UCP_OP_ATTR_FIELD_MEMORY_TYPE != 0) }
    }

    /// The same, with the memory known to be the host's if `is_certain`.
    #[inline(always)]
    pub(crate) const fn on_host_if(self, is_certain: bool) -> Self {
        Self { mask: self.mask | if is_certain { UCP_OP_ATTR_FIELD_MEMORY_TYPE } else { 0 }, ..self }
    }

    /// The same, but with a request and a callback even if it finishes at once.
    #[inline]
    pub(crate) fn never_immediate(self) -> Self {
        Self { mask: self.mask | UCP_OP_ATTR_FLAG_NO_IMM_CMPL, ..self }
    }

    /// The same, for an operation that is known to finish at once.
    pub(crate) fn known_immediate(self) -> Self {
        Self { mask: self.mask & !UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL, ..self }
    }

    /// Whether a send that finishes at once has only to return null.
    #[inline]
    pub(crate) fn may_skip_request(&self) -> bool {
        self.mask & UCP_OP_ATTR_FLAG_NO_IMM_CMPL == 0
    }

    /// How a message goes if nothing else has been asked for.
    #[inline]
    pub(crate) fn delivery(&self, engine: &ucp::Operations, len: usize) -> Delivery {
        if self.mask & UCP_OP_ATTR_FLAG_FAST_CMPL != 0 { engine.buffered_delivery(len) } else { Delivery::Auto }
    }

    /// Whether the operation gets no request.
    #[inline]
    pub(crate) fn is_implicit(&self) -> bool {
        self.mask & IMPLICIT != 0
    }

    /// Whether the call must finish at once or do nothing.
    #[inline]
    pub(crate) fn only_immediate(&self) -> bool {
        self.mask & UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL != 0
    }
}

/// Gives the mask, in which the bit of the memory type stays only for the host's.
#[cold]
fn check_rare_fields(api_minor: u32, mask: u32, memory_type: Option<std::ffi::c_int>) -> Result<u32> {
    const BOTH: u32 = UCP_OP_ATTR_FLAG_NO_IMM_CMPL | UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL;
    if mask & UCP_OP_ATTR_FIELD_REMOTE_DATATYPE != 0 {
        return Err(unsupported("remote datatypes"));
    }
    if mask & BOTH == BOTH {
        return Err(invalid("immediate completion is both forced and forbidden"));
    }
    let memory_type = memory_type.map(|memory_type| MemoryType::read(memory_type, api_minor)).transpose()?;
    Ok(if memory_type == Some(MemoryType::Host) { mask } else { mask & !UCP_OP_ATTR_FIELD_MEMORY_TYPE })
}

/// The result of a call under `UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL`. `None` is one that was not tried.
#[inline]
pub(crate) fn immediately(tried: Option<ucp::Result<()>>) -> Result<Opaque> {
    match tried {
        Some(Ok(())) => Ok(ptr::null_mut()),
        Some(Err(error)) if error.kind() != ucp::ErrorKind::TooLarge => Err(error.into()),
        _ => Err(Failure::new(UCS_ERR_NO_RESOURCE)),
    }
}
