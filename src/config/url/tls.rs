//! The TLS options of a URL, which may be spelled as in any of several tools.

use super::refuse;
use crate::error::Result;

/// How much protection a connection must have, from least to most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum TlsMode {
    Disabled,
    /// Plain text, unless the server insists on TLS.
    Allowed,
    /// TLS, unless the server has none.
    Preferred,
    Required,
    /// The server's certificate must come from a trusted authority.
    VerifyAuthority,
    /// The certificate must also name the host.
    VerifyHost,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Tls {
    /// The requested mode. With `None`, the driver's default applies.
    pub mode: Option<TlsMode>,
    /// The file of the authority that signed the server's certificate.
    pub authority: Option<String>,
    /// The files of the client's own certificate and key.
    pub certificate: Option<String>,
    pub key: Option<String>,
}

impl TlsMode {
    /// Parses the name of a mode. `word` must be in lower case, without `-` or `_`.
    pub(super) fn named(word: &str) -> Option<Self> {
        Some(match word {
            "disable" | "disabled" | "false" | "0" => Self::Disabled,
            "allow" => Self::Allowed,
            "prefer" | "preferred" => Self::Preferred,
            "require" | "required" | "true" | "1" => Self::Required,
            "verifyca" => Self::VerifyAuthority,
            "verifyfull" | "verifyidentity" => Self::VerifyHost,
            _ => return None,
        })
    }
}

impl Tls {
    pub fn is_required(&self) -> bool {
        self.mode >= Some(TlsMode::Required)
    }

    /// Records a requested mode. If several parameters require TLS, the strictest applies. Returns false if this mode
    /// contradicts an earlier one.
    pub(super) fn ask_for(&mut self, mode: TlsMode) -> bool {
        let agrees =
            self.mode.is_none_or(|earlier| earlier == mode || earlier.min(mode) >= TlsMode::Required);
        self.mode = self.mode.max(Some(mode));
        agrees
    }

    /// Raises the mode to what the certificate options imply: a client certificate requires TLS, and an authority
    /// requires verification. Otherwise the drivers would fall back to plain text, or skip the verification when the
    /// file is missing.
    pub(super) fn settle(&mut self) -> Result<()> {
        let implied = match self.authority.as_deref() {
            // To libpq, "system" means the system's authorities. They sign certificates for anyone, so the host name
            // must be verified too.
            Some("system") => TlsMode::VerifyHost,
            Some(_) => TlsMode::VerifyAuthority,
            None if self.certificate.is_some() || self.key.is_some() => TlsMode::Required,
            None => return Ok(()),
        };
        if self.ask_for(implied) {
            return Ok(());
        }
        refuse(
            "the URL names a certificate file (ssl_ca, sslrootcert, ssl_cert or ssl_key), \
             but its TLS mode allows plain text; remove the file or the mode",
        )
    }
}
