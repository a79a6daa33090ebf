//! A runtime for jobs of many processes: ranks, teams, collectives, one-sided access and active
//! messages, on rucx.
//!
//! ```
//! fn main() -> spmd::Result<()> {
//!     let job = spmd::init()?;
//!     let mut count = [1];
//!     job.world().allreduce(&mut count, spmd::op::sum)?;
//!     assert_eq!(count, [job.size()]);
//!     job.finish()
//! }
//! ```
//!
//! Start such a program with `rucx-run -n N`, or with MPICH's `mpiexec`. With no launcher it is a
//! job of one rank.
//!
//! | Start from | For |
//! |---|---|
//! | [`Job`], [`Options`] | Joining and ending the job; waiting; progress threads |
//! | [`Team`], [`Group`], [`op`] | Collectives and tagged messages |
//! | [`Segment`] | Puts, gets and atomics |
//! | [`Handler`], [`Message`] | Active messages |
//! | [`NamedBarrier`] | A barrier that compares ids |
//! | [`Event`] | Operations in flight |

mod am;
mod data;
mod error;
mod event;
mod group;
mod job;
mod named;
pub mod op;
mod options;
mod pmi;
mod runtime;
mod schedule;
mod segment;
mod team;

pub use am::{Category, FIRST_HANDLER, Handler, MAX_ARGUMENTS, Message, Payload, Token};
pub use data::{Data, Implicit, Release};
pub use error::{Error, Result};
pub use event::{AnyEvent, Event, test_all, test_some, wait_all, wait_some};
pub use group::Group;
pub use job::Job;
pub use named::{BarrierId, NamedBarrier};
pub use op::Plain;
pub use options::{HIDDEN_CONCURRENCY, Options, ProgressThread, Roles, init};
pub use schedule::Root;
pub use segment::{Segment, page_size};
pub use team::{Bridge, Status, Team};
pub use ucp::{Atomic, Region, Settings, Span, WaitMode};
