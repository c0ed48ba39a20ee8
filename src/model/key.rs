//! Validated text: keys, and the shorter names that label things.

use std::borrow::Borrow;
use std::fmt;
use std::ops::Deref;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use super::limits::{KEY_BYTES_MAX, NAME_BYTES_MAX};
use super::{Error, Result};

/// The name of a lock, semaphore or stock item: 1 to 1,024 bytes without control characters.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Key(SmolStr);

/// A label, tenant, host or id: 1 to 256 bytes without control characters.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Name(SmolStr);

impl Key {
    /// Checks `text`.
    pub fn new(text: impl AsRef<str>) -> Result<Self> {
        checked("key", text.as_ref(), KEY_BYTES_MAX).map(Self)
    }
}

impl FromStr for Key {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::new(text)
    }
}

impl Name {
    /// Checks `text`. An error calls it `what`: "label", "tenant".
    pub fn new(what: &str, text: impl AsRef<str>) -> Result<Self> {
        checked(what, text.as_ref(), NAME_BYTES_MAX).map(Self)
    }
}

fn checked(what: &str, text: &str, bytes_max: usize) -> Result<SmolStr> {
    if text.is_empty() {
        return Err(Error::invalid(format!("the {what} is empty")));
    }
    if text.len() > bytes_max {
        let bytes = text.len();
        return Err(Error::invalid(format!(
            "the {what} has {bytes} bytes; the limit is {bytes_max}"
        )));
    }
    // Every replica checks every key, and this pass has no branch to keep it from being vectorised.
    let is_plain = text.bytes().fold(true, |so_far, byte| so_far & (b' '..=b'~').contains(&byte));
    if !is_plain && let Some(control) = text.chars().find(|c| c.is_control()) {
        return Err(Error::invalid(format!(
            "the {what} {text:?} has the control character {control:?}"
        )));
    }
    Ok(SmolStr::new(text))
}

macro_rules! reads_as_str {
    ($($name:ident),*) => {$(
        impl $name {
            /// The text.
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl Deref for $name {
            type Target = str;

            fn deref(&self) -> &str {
                &self.0
            }
        }

        impl AsRef<str> for $name {
            fn as_ref(&self) -> &str {
                &self.0
            }
        }

        impl Borrow<str> for $name {
            fn borrow(&self) -> &str {
                &self.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self.as_str(), f)
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Debug::fmt(self.as_str(), f)
            }
        }
    )*};
}

reads_as_str!(Key, Name);

/// What a key names. Each kind has its own namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    /// An exclusive or read-write lock.
    Lock,
    /// A semaphore.
    Semaphore,
    /// A stock item.
    Stock,
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Lock => "lock",
            Self::Semaphore => "semaphore",
            Self::Stock => "stock",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bad_key_is_refused_with_its_cause() {
        let refusal = |text: &str| Key::new(text).unwrap_err().to_string();
        assert_eq!(refusal(""), "the key is empty");
        assert_eq!(refusal(&"é".repeat(513)), "the key has 1026 bytes; the limit is 1024");
        assert_eq!(refusal("a\u{1b}b"), r#"the key "a\u{1b}b" has the control character '\u{1b}'"#);
        assert!(refusal("a\u{85}").contains("control character"));
        assert_eq!(Key::new("é".repeat(512)).unwrap().len(), 1024);
    }
}
