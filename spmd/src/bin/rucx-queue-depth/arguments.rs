//! The command line. Its options have one dash and may be words, which clap cannot express.

pub const USAGE: &str = "\
Usage: rucx-queue-depth [OPTIONS] [ITERATIONS [MAX_DEPTH [MAX_SIZE]]]

Times the start of bursts of operations. The numbers default to 10, 1024 and 2097152; so does 0.

  Local buffer  -in inside the segment (default), -out on the heap
  Pattern       -a all ranks send, -f the first rank to the last (default: pairs, one way)
  Operation     -p put, -g get, -s short, -m medium, -l long (default: all)
  Style         -b bulk, -n non-bulk, -v value (default: all)
  Completion    -e explicit, -i implicit, -k blocking (default: all)
  Output        --csv one line per cell, in place of the tables";

/// The letters that select tables, by group.
const GROUPS: [&str; 3] = ["pgsml", "bnv", "eik"];

pub struct Arguments {
    letters: String,
    pub inside: bool,
    pub csv: bool,
    pub iterations: usize,
    pub max_depth: usize,
    pub max_size: usize,
}

impl Arguments {
    pub fn parse(words: &[String]) -> Result<Arguments, String> {
        let (options, numbers) = words.split_at(words.iter().take_while(|word| word.starts_with('-')).count());
        let (mut letters, mut inside, mut csv) = (String::new(), true, false);
        for option in options {
            match &option[1..] {
                "in" => inside = true,
                "out" => inside = false,
                "-csv" => csv = true,
                "h" | "-help" => return Err(String::new()),
                letter if letter.len() == 1 && "afpgsmlbnveik".contains(letter) => letters += letter,
                _ => return Err(format!("unknown option {option:?}")),
            }
        }
        if letters.contains('a') && letters.contains('f') {
            return Err("-a and -f exclude each other".into());
        }
        if numbers.len() > 3 {
            return Err("more than three numbers".into());
        }
        let number = |index: usize, name, default, max: usize| match numbers.get(index).map(|word| word.parse()) {
            None | Some(Ok(0)) => Ok(default),
            Some(Ok(value)) if value <= max => Ok(value),
            _ => Err(format!("{name} is {:?}, not a number from 0 to {max}", numbers[index])),
        };
        Ok(Arguments {
            letters,
            inside,
            csv,
            iterations: number(0, "ITERATIONS", 10, 1 << 30)?,
            max_depth: number(1, "MAX_DEPTH", 1024, 1 << 24)?,
            max_size: number(2, "MAX_SIZE", 2 << 20, 1 << 31)?,
        })
    }

    pub fn has(&self, letter: char) -> bool {
        self.letters.contains(letter)
    }

    /// Whether each of a table's letters was given, or belongs to a group of which none was.
    pub fn selects(&self, letters: &str) -> bool {
        let open = |letter| GROUPS.iter().any(|group| group.contains(letter) && !group.chars().any(|c| self.has(c)));
        letters.chars().all(|letter| self.has(letter) || open(letter))
    }
}
