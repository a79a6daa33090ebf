//! The short send and the short receive. Whatever a function here declines, it has not touched, and the general
//! paths deal with it. With `SHORT` a function makes no call, and so declines more.

mod deliver;
mod own;
mod post;
mod run;
mod send;
#[allow(unsafe_code)]
mod shortcut;

pub use self::own::send_to_self;
pub use self::post::{Receipt, post_raw, receive_first, receive_raw};
pub use self::run::on_run;
pub use self::send::{
    CachedEndpoint, join_in_ring, send_frame, send_in_ring, send_synchronous, send_to_cached, stream_in_ring,
};
pub use self::shortcut::{receive_from_ring, take_active, take_expected, take_other, take_raw};
