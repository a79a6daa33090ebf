//! `ucp_config_t`, which is rucx's [`Settings`].

mod names;

use std::ffi::{c_char, c_uint};
use std::path::Path;

use libc::FILE;
use ucp::Settings;
use ucs::settings::full_name;

use crate::abi::*;
use crate::convert::{from_handle, into_handle, print, print_comment, string};
use crate::status::{Failure, Result, invalid, or_default, to_status};

/// The settings from each `ucx.conf`, then the file at `path`, then the environment, then the variables that begin with `prefix`.
pub(crate) fn read(prefix: Option<&str>, path: Option<&str>) -> Result<Settings> {
    let settings = Settings::gather(path.map(Path::new), prefix);
    // Also on failure, so that its cause is seen.
    settings.as_ref().unwrap_or(&Settings::default()).log_to_stderr();
    Ok(with_c_defaults(settings?)?)
}

/// UCX admits tracers unasked, and its programs count on cross-memory attach.
fn with_c_defaults(settings: Settings) -> ucp::Result<Settings> {
    if settings.is_given("RUCX_SHM_PTRACER") { Ok(settings) } else { settings.with("RUCX_SHM_PTRACER", "y") }
}

fn modify(settings: &mut Settings, name: &str, value: &str) -> Result<()> {
    if let Some(name) = full_name(name) {
        settings.set(name, value)?;
        if name == "UCX_LOG_LEVEL" {
            settings.apply_log_level();
        }
        return Ok(());
    }
    let name = name.trim().to_ascii_uppercase();
    if name.starts_with("RUCX_") {
        // It fails, with the nearest name.
        _ = settings.set(&name, value).map_err(Failure::from);
        return Err(Failure::new(UCS_ERR_NO_ELEM));
    }
    let name = name.strip_prefix("UCX_").unwrap_or(&name);
    if !names::ucx_has(name) {
        match names::misspelling_of(name) {
            Some(known) => tracing::warn!("UCX 1.22 has no setting {name:?}; the nearest is {known}"),
            // Clients try the names of later versions, and go on without them.
            None => tracing::info!("UCX 1.22 has no setting {name:?}"),
        }
        return Err(Failure::new(UCS_ERR_INVALID_PARAM));
    }
    // Clients tune UCX's own machinery by name, and give up if refused.
    tracing::info!("the setting {name:?} has no effect on rucx");
    settings.set_foreign(format!("UCX_{name}"), value);
    Ok(())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_config_read(prefix: *const c_char, path: *const c_char, out: *mut *mut Settings) -> Status {
    // SAFETY: the C contract.
    to_status(|| unsafe {
        out.write(into_handle(read(string(prefix).as_deref(), string(path).as_deref())?));
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_config_release(config: *mut Settings) {
    // SAFETY: the C contract.
    drop(unsafe { from_handle(config) });
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_config_modify(config: &mut Settings, name: *const c_char, value: *const c_char) -> Status {
    to_status(|| {
        // SAFETY: the C contract.
        let (name, value) = unsafe { string(name).zip(string(value)) }.ok_or_else(|| invalid("a null string"))?;
        modify(config, &name, &value)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_config_print(config: &Settings, stream: *mut FILE, title: *const c_char, flags: c_uint) {
    // SAFETY: the C contract.
    or_default(|| unsafe {
        if flags & UCS_CONFIG_PRINT_HEADER != 0 {
            print_comment(stream, &string(title).unwrap_or_default());
        }
        let ours = Settings::ALL.iter().map(|setting| {
            let value = config.get(setting.name).unwrap_or_default();
            (setting.name, value, setting.meaning, value == setting.default)
        });
        let foreign = config.foreign().iter().filter(|(name, _)| name.strip_prefix("UCX_").is_some_and(names::ucx_has));
        let foreign = foreign.map(|(name, value)| (&**name, &**value, "It has no effect on rucx.", false));
        for (name, value, meaning, is_default) in ours.chain(foreign).filter(|_| flags & UCS_CONFIG_PRINT_CONFIG != 0) {
            if flags & UCS_CONFIG_PRINT_DOC != 0 {
                print_comment(stream, meaning);
            }
            let as_comment = flags & UCS_CONFIG_PRINT_COMMENT_DEFAULT != 0 && is_default;
            print(stream, &format!("{}{name}={value}\n", if as_comment { "# " } else { "" }));
        }
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tracers_are_admitted_in_c_unless_that_is_switched_off_and_not_in_rust() {
        let switched_off = Settings::default().with("RUCX_SHM_PTRACER", "n").unwrap();
        let admits = [Settings::default(), switched_off].map(|given| *with_c_defaults(given).unwrap().shm_ptracer());
        assert_eq!((admits, *Settings::default().shm_ptracer()), ([true, false], false));
    }
}
