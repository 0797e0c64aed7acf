"""Read the IRS's county migration files, the BEA's county tables and the Census's county geography.

A county is its FIPS code as a number: 1000 * state + county. Names are never read, since they drift
from year to year and are in more than one encoding.
"""

import gzip
import io
import math
import re
import shutil
import urllib.request
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from demos.amcn import workbooks
from runtime import data_loading, reporting

IRS = "https://www.irs.gov/pub/irs-soi/"
BEA = "https://apps.bea.gov/regional/zip/CAINC1.zip"
CENTERS = "https://www2.census.gov/geo/docs/reference/cenpop2010/county/CenPop2010_Mean_CO.txt"
ADJACENCY = "https://www2.census.gov/geo/docs/reference/county_adjacency.txt"
FLOW_FILE = r"county(in|out)flow(\d\d)(\d\d)\.csv"
WORKBOOK_FILE = r"(^|/)[^/~]+\.xlsx?"  # Excel's lock files start with ~
RENAMED = {46113: 46102, 2270: 2158, 12025: 12086}
# In place of the other county, these codes mark a total. The rest above state 56 are parts of them.
TOTALS = {96000: "all", 97003: "other states"}
BEFORE_2011 = {
    "state_code_origin": "y1_statefips", "county_code_origin": "y1_countyfips",
    "state_code_dest": "y2_statefips", "county_code_dest": "y2_countyfips",
    "return_num": "n1", "exmpt_num": "n2", "aggr_agi": "agi",
}  # fmt: skip

Counts = tuple[int, int, int]  # tax returns, people on them, and thousands of dollars of income


@dataclass
class Flows:
    """One year and direction. Suppressed counts are left out."""

    direction: str  # "in" or "out"
    moves: dict[tuple[int, int], Counts] = field(default_factory=dict)  # by origin and destination
    totals: dict[tuple[int, str], Counts] = field(default_factory=dict)  # TOTALS, and "stayed"
    suppressed_count: int = field(default=0, compare=False)  # of rows


def read_matching_files(path: Path, pattern: str) -> Iterator[tuple[str, bytes]]:
    """The file itself, or those in a directory or a zip whose names match."""
    try:
        if path.is_dir():
            for file in sorted(path.iterdir()):
                if re.search(rf"{pattern}(\.gz)?$|\.zip$", file.name, re.IGNORECASE):
                    yield from read_matching_files(file, pattern)
        elif path.suffix.lower() == ".zip":
            with zipfile.ZipFile(path) as archive:
                for name in archive.namelist():
                    if re.search(f"{pattern}$", name, re.IGNORECASE) and "__MACOSX" not in name:
                        yield Path(name).name, archive.read(name)
        else:
            data = path.read_bytes()
            yield path.name, gzip.decompress(data) if path.suffix.lower() == ".gz" else data
    except (zipfile.BadZipFile, gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path.name} is damaged: {error}") from None


def parse_table(data: bytes, has_footer: bool = False) -> Iterator[dict[str, str]]:
    """With the header in lower case. Bytes that are not UTF-8 occur only in names."""
    lines = data.decode("utf-8-sig", errors="replace").splitlines()
    while has_footer and lines and not re.match(r"\W*\d{4,5}\b", lines[-1]):
        lines.pop()
    for row in data_loading.read_csv(io.StringIO("\n".join(lines))):
        yield {name.lower(): cell for name, cell in row.items()}


def parse_integer(row: dict[str, str], column: str) -> int:
    if column not in row:
        raise ValueError(f"there is no column {column!r}, only {list(row)[:12]}")
    try:
        return int(row[column].strip(' "').removesuffix(".0"))  # as pandas may save it
    except ValueError:
        if row[column].strip() == "d" and column in ("n1", "n2", "agi"):
            return -1  # how the IRS's workbooks mark a suppressed count
        raise ValueError(f"{column} is {row[column]!r}, not a plain whole number") from None


def parse_county_code(row: dict[str, str], state: str, within: str) -> int:
    code = 1000 * parse_integer(row, state) + parse_integer(row, within)
    return RENAMED.get(code, code)


def is_county(code: int) -> bool:
    return 1000 < code < 57000 and code % 1000 != 0


def read_flows(data: bytes) -> Flows:
    flows = collect_flows(enumerate(parse_table(data), 1))
    if flows is None or not flows.moves:
        raise ValueError("it has no flow between two counties")
    return flows


def collect_flows(
    numbered_rows: Iterable[tuple[int, dict[str, str]]], flows: Flows | None = None
) -> Flows | None:
    """Add the rows to `flows`, or to new flows in the direction that their columns imply."""
    for number, row in numbered_rows:
        if "return_num" in row:
            row = {BEFORE_2011.get(name, name): cell for name, cell in row.items()}
        if flows is None:  # the name is the other side's; without one, the file's own comes first
            side = next((name[:2] for name in row if name.endswith("_countyname")), None)
            flows = Flows(
                "in" if side == "y1" or not side and next(iter(row))[:2] == "y2" else "out"
            )
        try:
            origin = parse_county_code(row, "y1_statefips", "y1_countyfips")
            destination = parse_county_code(row, "y2_statefips", "y2_countyfips")
            counts = parse_integer(row, "n1"), parse_integer(row, "n2"), parse_integer(row, "agi")
            own, other = (destination, origin) if flows.direction == "in" else (origin, destination)
            if not is_county(own) or counts[0] <= 0:  # income can be negative; returns cannot
                flows.suppressed_count += counts[0] < 0
                continue
            if other == own or other in TOTALS:
                kept = flows.totals.setdefault((own, TOTALS.get(other, "stayed")), counts)
            elif is_county(other):
                kept = flows.moves.setdefault((origin, destination), counts)
            else:
                continue
            if kept != counts:
                raise ValueError(f"{origin:05} to {destination:05} came before, with other counts")
        except ValueError as error:
            raise ValueError(f"row {number}: {error}") from None
    return flows


def read_years(paths: list[Path], years: tuple[int, ...] | None) -> dict[int, dict[str, Flows]]:
    """By the later year of filing, and then by direction: countyinflow1415.csv is [2015]["in"]."""
    found: dict[int, dict[str, Flows]] = {}
    workbook_files = []
    for path in paths:
        for name, data in read_matching_files(path, f"(?:{FLOW_FILE}|{WORKBOOK_FILE})"):
            if re.search(r"\.xlsx?(\.gz)?$", name.lower()):
                workbook_files.append((name, data))
                continue
            with reporting.prefix_errors(name):
                if not (named := re.search(FLOW_FILE, name.lower())):
                    raise ValueError("its year is read from a name such as countyinflow1415.csv")
                year = int(named[3]) + (1900 if int(named[3]) > 80 else 2000)
                if years is None or year in years:
                    flows = read_flows(data)
                    if flows.direction != named[1]:
                        raise ValueError(f"it has the columns of an {flows.direction}flow file")
                    if found.setdefault(year, {}).setdefault(flows.direction, flows) != flows:
                        raise ValueError("another file for that year and direction differs from it")
    add_workbooks(found, workbook_files, years)
    for year in years or found or [2015]:
        if "in" not in found.get(year, {}):
            raise ValueError(f"found no inflow file, such as {format_file_name('in', year)}")
        if not found[year]["in"].moves:
            raise ValueError(f"the workbooks of {year} have no flow between two counties")
    return dict(sorted(found.items()))


def add_workbooks(
    found: dict[int, dict[str, Flows]],
    files: list[tuple[str, bytes]],
    years: tuple[int, ...] | None,
) -> None:
    """Merge the states. A national CSV, which the IRS zips beside them, takes precedence."""
    national_keys = {(year, direction) for year in found for direction in found[year]}
    unused_count = 0
    for name, data in files:
        is_used = False
        with reporting.prefix_errors(name):
            for year, direction, rows in workbooks.read_county_sheets(data):
                if (years is None or year in years) and (year, direction) not in national_keys:
                    flows = found.setdefault(year, {}).setdefault(direction, Flows(direction))
                    collect_flows(rows, flows)
                    is_used = True
        unused_count += not is_used
    if unused_count:
        print(
            f"{unused_count} workbooks are not used: they have no county sheet of these years, "
            "or a CSV has the same flows"
        )


def format_file_name(direction: str, year: int) -> str:
    return f"county{direction}flow{(year - 1) % 100:02}{year % 100:02}.csv"


def read_series(path: Path, line: int, year: int) -> dict[int, float]:
    """One line of a BEA table, such as CAINC1's 3, income per head. Gaps are left out."""
    values: dict[int, float] = {}
    for _, data in read_matching_files(path, r"ALL_AREAS[\d_]*\.csv"):
        for row in parse_table(data, has_footer=True):
            code = parse_integer(row, "geofips")
            if parse_integer(row, "linecode") != line or not is_county(code):
                continue
            if str(year) not in row:
                years = [name for name in row if name.isdecimal()] or ["none"]
                raise ValueError(f"it has no year {year}, only {min(years)} to {max(years)}")
            if re.fullmatch(r"\([A-Z]+\)|0?", row[str(year)].strip()):  # such as (NA)
                continue
            with reporting.prefix_errors(f"county {code:05}"):
                if (value := parse_integer(row, str(year))) <= 0:
                    raise ValueError(f"{value} has no logarithm")
                if values.setdefault(RENAMED.get(code, code), value) != value:
                    raise ValueError("it has two values; give one table")
    if not values:
        raise ValueError(f"found no county with line {line} in a table such as CAINC1__ALL_AREAS")
    return values


def read_centers(path: Path) -> dict[int, tuple[float, float]]:
    """Longitude and latitude, from the Census's file or one with fips, pclon10 and pclat10."""
    centers = {}
    for _, data in read_matching_files(path, r"\.(csv|txt)"):
        for row in parse_table(data):
            code = (
                parse_integer(row, "fips")
                if "fips" in row
                else parse_county_code(row, "statefp", "countyfp")
            )
            position = (
                row.get("longitude", row.get("pclon10")),
                row.get("latitude", row.get("pclat10")),
            )
            if position[0] is None or position[1] is None:
                raise ValueError("expected the columns longitude and latitude")
            if "NA" not in position and math.isfinite(float(position[0]) + float(position[1])):
                centers[RENAMED.get(code, code)] = float(position[0]), float(position[1])
    return centers


def read_adjacency(path: Path) -> list[tuple[int, int]]:
    """Return the pairs of distinct counties that share a border, in both orders.

    A line has a name, its code, a neighbor's name and its code, separated by tabs or by `|`.
    Where the first two cells are empty, the county is that of the line before.
    """
    pairs, code = set[tuple[int, int]](), None
    for _, data in read_matching_files(path, r"adjacency\d*\.txt"):
        for number, line in enumerate(data.decode("utf-8-sig", errors="replace").splitlines(), 1):
            if not line.strip() or number == 1 and "GEOID" in line.upper():
                continue
            cells = [cell.strip(' "') for cell in re.split(r"[\t|]", line)]
            has_codes = len(cells) >= 4 and (cells[1] or code and cells[3])
            if not has_codes or not all(re.fullmatch(r"(\d{4,5})?", c) for c in cells[1:4:2]):
                raise ValueError(f"line {number}: expected a name, a code, a name and a code")
            code = int(cells[1] or code or 0)
            if cells[3]:  # an island has no neighbor
                a, b = (RENAMED.get(each, each) for each in (code, int(cells[3])))
                pairs |= {(a, b), (b, a)}
    if not (distinct_pairs := sorted((a, b) for a, b in pairs if a != b)):
        raise ValueError("it has no pair of adjacent counties")
    return distinct_pairs


def download_files(directory: Path, years: tuple[int, ...]) -> list[Path]:
    """Fetch what the directory lacks. Return the paths of the target, centers and adjacency."""
    directory.mkdir(parents=True, exist_ok=True)
    flows = [
        IRS + format_file_name(direction, year) for year in years for direction in ("in", "out")
    ]
    for url in [*flows, BEA, CENTERS, ADJACENCY]:
        if not (path := directory / Path(url).name).exists():
            print(f"downloading {url}", flush=True)
            request = urllib.request.Request(url, headers={"User-Agent": "async-ppo"})
            partial = path.with_name(path.name + ".partial")
            with (
                reporting.prefix_errors(url),
                urllib.request.urlopen(request, timeout=60) as response,
            ):
                with partial.open("wb") as file:
                    shutil.copyfileobj(response, file)
                if response.length or response.headers.get_content_type() == "text/html":
                    raise ValueError("the server sent a web page, or only a part of the file")
            partial.rename(path)
    return [directory / Path(url).name for url in (BEA, CENTERS, ADJACENCY)]
