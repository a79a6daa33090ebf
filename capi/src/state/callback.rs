//! The client's completion callbacks.

use crate::abi::*;

#[derive(Clone, Copy)]
pub(crate) enum Callback {
    None,
    Send(SendCallback),
    SendNbx(SendNbxCallback),
    Tag(TagCallback),
    TagNbx(TagNbxCallback),
    Length(LengthCallback),
    LengthNbx(LengthNbxCallback),
}

impl Callback {
    /// # Safety
    /// The callback is the client's, of the type that the request's posting call takes.
    #[inline(never)]
    pub(crate) unsafe fn call(
        self,
        request: Opaque,
        status: Status,
        sender_tag: u64,
        length: usize,
        user_data: Opaque,
    ) {
        let mut info = ucp_tag_recv_info_t { sender_tag, length };
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::None => {}
                Self::Send(call) => call(request, status),
                Self::SendNbx(call) => call(request, status, user_data),
                Self::Tag(call) => call(request, status, &raw mut info),
                Self::TagNbx(call) => call(request, status, &raw const info, user_data),
                Self::Length(call) => call(request, status, length),
                Self::LengthNbx(call) => call(request, status, length, user_data),
            }
        }
    }
}
