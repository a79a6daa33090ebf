//! The 26 tests.

use serde::{Deserialize, Serialize};

/// The layer that a test calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Api {
    Uct,
    Ucp,
}

/// The call that a test repeats.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Am,
    Tag,
    TagSync,
    Stream,
    Put,
    Get,
    Add,
    FetchAdd,
    Swap,
    CompareSwap,
}

impl Operation {
    /// In the order of their discriminants.
    pub const ALL: [Self; 10] = [
        Self::Am,
        Self::Tag,
        Self::TagSync,
        Self::Stream,
        Self::Put,
        Self::Get,
        Self::Add,
        Self::FetchAdd,
        Self::Swap,
        Self::CompareSwap,
    ];

    /// Whether the target's program takes no part in it.
    pub const fn is_one_sided(self) -> bool {
        !matches!(self, Self::Am | Self::Tag | Self::TagSync | Self::Stream)
    }

    pub const fn is_atomic(self) -> bool {
        matches!(self, Self::Add | Self::FetchAdd | Self::Swap | Self::CompareSwap)
    }
}

/// Who sends, and what the time of an iteration is called.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pattern {
    /// The sides take turns. Latency is half an iteration.
    PingPong,
    /// One way, and each operation has an answer.
    Latency,
    /// One way.
    Overhead,
}

/// What is fixed about a test.
#[derive(Clone, Copy, Debug)]
pub struct Definition {
    pub name: &'static str,
    pub api: Api,
    pub operation: Operation,
    pub pattern: Pattern,
    /// The default of `-O`.
    pub window: usize,
    pub title: &'static str,
}

macro_rules! tests {
    ($($test:ident $name:literal $api:ident $operation:ident $pattern:ident $window:literal $title:literal)+) => {
        /// A value of `-t`.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
        pub enum Test {
            $(#[value(name = $name, help = $title)] #[serde(rename = $name)] $test,)+
        }

        impl Test {
            pub const fn definition(self) -> Definition {
                match self {
                    $(Self::$test => Definition {
                        name: $name,
                        api: Api::$api,
                        operation: Operation::$operation,
                        pattern: Pattern::$pattern,
                        window: $window,
                        title: $title,
                    },)+
                }
            }
        }
    };
}

tests! {
    AmLat      "am_lat"       Uct Am          PingPong  1 "UCT active message latency"
    PutLat     "put_lat"      Uct Put         PingPong  1 "UCT put latency"
    AddLat     "add_lat"      Uct Add         PingPong  1 "UCT atomic add latency"
    Get        "get"          Uct Get         Latency   1 "UCT get latency"
    Fadd       "fadd"         Uct FetchAdd    Latency   1 "UCT fetch-and-add latency"
    Swap       "swap"         Uct Swap        Latency   1 "UCT swap latency"
    Cswap      "cswap"        Uct CompareSwap Latency   1 "UCT compare-and-swap latency"
    AmBw       "am_bw"        Uct Am          Overhead  1 "UCT active message bandwidth and rate"
    PutBw      "put_bw"       Uct Put         Overhead 32 "UCT put bandwidth and rate"
    GetBw      "get_bw"       Uct Get         Overhead 32 "UCT get bandwidth and rate"
    AddMr      "add_mr"       Uct Add         Overhead  1 "UCT atomic add rate"
    TagLat     "tag_lat"      Ucp Tag         PingPong  1 "UCP tagged latency"
    TagBw      "tag_bw"       Ucp Tag         Overhead 32 "UCP tagged bandwidth and rate"
    TagSyncLat "tag_sync_lat" Ucp TagSync     PingPong  1 "UCP synchronous tagged latency"
    TagSyncBw  "tag_sync_bw"  Ucp TagSync     Overhead 32 "UCP synchronous tagged bandwidth and rate"
    UcpPutLat  "ucp_put_lat"  Ucp Put         PingPong  1 "UCP put latency"
    UcpPutBw   "ucp_put_bw"   Ucp Put         Overhead 32 "UCP put bandwidth and rate"
    UcpGet     "ucp_get"      Ucp Get         Latency   1 "UCP get latency"
    UcpAdd     "ucp_add"      Ucp Add         Overhead  1 "UCP atomic add rate"
    UcpFadd    "ucp_fadd"     Ucp FetchAdd    Latency   1 "UCP fetch-and-add latency"
    UcpSwap    "ucp_swap"     Ucp Swap        Latency   1 "UCP swap latency"
    UcpCswap   "ucp_cswap"    Ucp CompareSwap Latency   1 "UCP compare-and-swap latency"
    StreamBw   "stream_bw"    Ucp Stream      Overhead  1 "UCP stream bandwidth and rate"
    StreamLat  "stream_lat"   Ucp Stream      PingPong  1 "UCP stream latency"
    UcpAmLat   "ucp_am_lat"   Ucp Am          PingPong  1 "UCP active message latency"
    UcpAmBw    "ucp_am_bw"    Ucp Am          Overhead 32 "UCP active message bandwidth and rate"
}
