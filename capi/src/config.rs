//! `ucp_config_t`, which is rucx's [`Settings`].

use std::ffi::{c_char, c_uint};
use std::{env, fs, io};

use libc::FILE;
use ucp::Settings;

use crate::abi::*;
use crate::convert::{from_handle, into_handle, print, print_comment, string};
use crate::status::{Failure, Result, invalid, or_default, to_status};

/// The settings from a file, then the environment, then the variables that begin with `prefix`.
pub(crate) fn read(prefix: Option<&str>, path: Option<&str>) -> Result<Settings> {
    let settings = gather(prefix, path);
    // Also on failure, so that its cause is seen.
    settings.as_ref().unwrap_or(&Settings::default()).log_to_stderr();
    Ok(settings?)
}

fn gather(prefix: Option<&str>, path: Option<&str>) -> ucp::Result<Settings> {
    let mut settings = Settings::default();
    let text = match path.map(|path| (path, fs::read_to_string(path))) {
        // UCX's header says that a missing file is ignored.
        Some((path, Err(error))) if error.kind() != io::ErrorKind::NotFound => {
            return Err(ucp::Error::system(format_args!("reading {path}"), error));
        }
        Some((_, Ok(text))) => text,
        _ => String::new(),
    };
    let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
    for line in lines.filter(|line| !line.is_empty() && !line.starts_with(['#', ';', '['])) {
        let (name, value) = line.split_once('=').ok_or_else(|| {
            ucs::error!(InvalidSetting, "{}: expected NAME=value, not {line:?}", path.unwrap_or_default())
        })?;
        modify(&mut settings, name, value)?;
    }
    let prefix = prefix.filter(|prefix| !prefix.is_empty()).map(|prefix| format!("{prefix}_"));
    for prefix in [""].into_iter().chain(prefix.as_deref()) {
        for setting in Settings::ALL {
            if let Some(value) = env::var_os(format!("{prefix}{}", setting.name)) {
                settings.set(setting.name, &value.to_string_lossy())?;
            }
        }
    }
    Ok(settings)
}

/// Clients tune UCX's own machinery by name and give up if refused, so only our names are checked.
fn modify(settings: &mut Settings, name: &str, value: &str) -> ucp::Result<()> {
    if settings.get(name).is_some() || name.trim().to_ascii_uppercase().starts_with("RUCX_") {
        return settings.set(name, value);
    }
    tracing::info!("the setting {name:?} has no effect on rucx");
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
        modify(config, &name, &value).map_err(|error| {
            let failure = Failure::from(error);
            if config.get(&name).is_some() { failure } else { Failure::new(UCS_ERR_NO_ELEM) }
        })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_config_print(config: &Settings, stream: *mut FILE, title: *const c_char, flags: c_uint) {
    // SAFETY: the C contract.
    or_default(|| unsafe {
        if flags & UCS_CONFIG_PRINT_HEADER != 0 {
            print_comment(stream, &string(title).unwrap_or_default());
        }
        for setting in Settings::ALL.iter().filter(|_| flags & UCS_CONFIG_PRINT_CONFIG != 0) {
            if flags & UCS_CONFIG_PRINT_DOC != 0 {
                print_comment(stream, setting.meaning);
            }
            let value = config.get(setting.name).unwrap_or_default();
            let as_comment = flags & UCS_CONFIG_PRINT_COMMENT_DEFAULT != 0 && value == setting.default;
            print(stream, &format!("{}{}={value}\n", if as_comment { "# " } else { "" }, setting.name));
        }
    });
}
