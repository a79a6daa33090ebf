//! The server's side of PMI-1, free of I/O: a key-value store and a barrier.

use std::collections::HashMap;

use crate::wire::field;

const MAX_KEY: usize = 64;
const MAX_VALUE: usize = 1024;

/// What the launcher does about one request.
#[derive(Debug, PartialEq)]
pub enum Action {
    Nothing,
    Reply(String),
    /// Send this to every rank.
    Broadcast(&'static str),
    /// End the job with this code.
    Abort(u8),
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Stage {
    Outside,
    Joined,
    InBarrier,
    Finalized,
}

pub struct Server {
    store: HashMap<String, String>,
    stages: Vec<Stage>,
}

impl Server {
    pub fn new(size: usize) -> Server {
        // MPICH asks which ranks share a host.
        let mapping = ("PMI_process_mapping".into(), format!("(vector,(0,1,{size}))"));
        Server { store: HashMap::from([mapping]), stages: vec![Stage::Outside; size] }
    }

    /// Whether the rank joined the job and has not said goodbye.
    pub fn is_active(&self, rank: usize) -> bool {
        matches!(self.stages[rank], Stage::Joined | Stage::InBarrier)
    }

    /// Whether any rank waits for all the others.
    pub fn barrier_is_open(&self) -> bool {
        self.stages.contains(&Stage::InBarrier)
    }

    /// Serves one line. An error describes a request that makes no sense.
    pub fn serve(&mut self, rank: usize, line: &str) -> Result<Action, String> {
        let quoted = || format!("{:?}", line.trim().chars().take(80).collect::<String>());
        let need = |key| field(line, key).ok_or_else(|| format!("{} has no {key}", quoted()));
        if line.trim().is_empty() {
            return Ok(Action::Nothing);
        }
        let reply = match need("cmd")? {
            "init" => {
                self.stages[rank] = Stage::Joined;
                let rc = if need("pmi_version")? == "1" { 0 } else { -1 };
                format!("response_to_init pmi_version=1 pmi_subversion=1 rc={rc}")
            }
            "get_maxes" => format!("maxes kvsname_max=256 keylen_max={MAX_KEY} vallen_max={MAX_VALUE}"),
            "get_appnum" => "appnum appnum=0".into(),
            "get_universe_size" => format!("universe_size size={}", self.stages.len()),
            "get_my_kvsname" => format!("my_kvsname kvsname=rucx-{}", std::process::id()),
            "put" => match (need("key")?, need("value")?) {
                (key, value) if key.len() > MAX_KEY || value.len() > MAX_VALUE => {
                    "put_result rc=-1 msg=key_or_value_too_long".into()
                }
                (key, value) => {
                    self.store.insert(key.into(), value.into());
                    "put_result rc=0 msg=success".into()
                }
            },
            "get" => match self.store.get(need("key")?) {
                Some(value) => format!("get_result rc=0 msg=success value={value}"),
                None => "get_result rc=-1 msg=key_not_found value=unknown".into(),
            },
            "barrier_in" => {
                self.stages[rank] = Stage::InBarrier;
                if self.stages.iter().any(|&stage| stage != Stage::InBarrier) {
                    return Ok(Action::Nothing);
                }
                self.stages.fill(Stage::Joined);
                return Ok(Action::Broadcast("cmd=barrier_out\n"));
            }
            "finalize" => {
                self.stages[rank] = Stage::Finalized;
                "finalize_ack".into()
            }
            "abort" => {
                // A code that does not fit must not wrap round to success.
                let code = field(line, "exitcode").and_then(|code| code.parse().ok());
                return Ok(Action::Abort(code.unwrap_or(1)));
            }
            _ => return Err(format!("{} is not supported", quoted())),
        };
        Ok(Action::Reply(format!("cmd={reply}\n")))
    }
}
