//! The escape sequences with which a user leaves a terminal session. They are those of ssh.

const ESCAPE: u8 = b'~';
const CTRL_Z: u8 = 0x1a;

pub(crate) const HELP: &str = "\r\nAt the start of a line:\r
  ~.   disconnect\r
  ~^Z  suspend this client\r
  ~~   send one ~\r
  ~?   show this list\r\n";

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Escape {
    Disconnect,
    Suspend,
    Help,
}

#[derive(Default)]
pub(crate) enum Escapes {
    #[default]
    StartOfLine,
    AfterEscape,
    InLine,
}

impl Escapes {
    /// Takes one typed byte, and appends to `keys` what the remote terminal must get.
    pub fn filter(&mut self, byte: u8, keys: &mut Vec<u8>) -> Option<Escape> {
        let escape = match (&self, byte) {
            (Self::StartOfLine, ESCAPE) => {
                *self = Self::AfterEscape;
                return None;
            }
            (Self::AfterEscape, b'.') => Escape::Disconnect,
            (Self::AfterEscape, CTRL_Z) => Escape::Suspend,
            (Self::AfterEscape, b'?') => Escape::Help,
            _ => {
                if matches!(self, Self::AfterEscape) && byte != ESCAPE {
                    keys.push(ESCAPE);
                }
                keys.push(byte);
                *self = if matches!(byte, b'\r' | b'\n') { Self::StartOfLine } else { Self::InLine };
                return None;
            }
        };
        *self = Self::StartOfLine;
        Some(escape)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(typed: &str, sent: &str, expected: &[Escape]) {
        let (mut escapes, mut keys) = (Escapes::default(), Vec::new());
        let found = Vec::from_iter(typed.bytes().filter_map(|byte| escapes.filter(byte, &mut keys)));
        assert_eq!((keys.as_slice(), found.as_slice()), (sent.as_bytes(), expected), "{typed:?}");
    }

    #[test]
    fn an_escape_counts_only_at_the_start_of_a_line() {
        check("~.", "", &[Escape::Disconnect]);
        check("ls\r~?~\x1a", "ls\r", &[Escape::Help, Escape::Suspend]);
        check("cd ~.", "cd ~.", &[]);
    }

    #[test]
    fn a_tilde_that_starts_no_escape_is_sent() {
        check("~/bin/x\r", "~/bin/x\r", &[]);
        check("~~.", "~.", &[]);
        check("~\r~.", "~\r", &[Escape::Disconnect]);
    }
}
