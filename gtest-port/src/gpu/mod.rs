//! GPU memory, for `--gpu`. The suites of tags, active messages and host regions have cases for it too.
//!
//! `ucp_gpu_stand_in_test` steers the stand-in for the driver. The others run on a real one too.

#[allow(unsafe_code)]
mod driver;
mod endings;
mod one_sided;
#[allow(unsafe_code)]
mod order;
#[allow(unsafe_code)]
mod rdma;
#[allow(unsafe_code)]
mod sharing;

pub const SUITES: &[&[crate::harness::Suite]] =
    &[one_sided::SUITES, order::SUITES, sharing::SUITES, endings::SUITES, rdma::SUITES];
