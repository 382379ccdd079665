from dataclasses import replace
from fractions import Fraction

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from benchmarks.math_reward import disagreements, read
from lockstep.rl.rewards import math
from tests.rl.rewards.common import sample

# The reward's own alarm would cancel the one that pytest-timeout sets.
pytestmark = pytest.mark.timeout(600, method="thread")
quick = settings(max_examples=60, deadline=None, derandomize=True)


def grade(response, label):
    return math.reward(sample(response, label))


def table(text):
    """Each line is a label, `==` or `!=`, and answers that are separated by `;;`."""
    rows = []
    for line in filter(str.strip, text.splitlines()):
        sign = " == " if " == " in line else " != "
        label, answers = line.strip().split(sign, 1)
        for answer in answers.split(" ;; "):
            rows.append((label, answer.replace("⏎", "\n"), sign == " == "))
    return rows


def wrong_verdicts(text, template="{}"):
    return [row for row in table(text) if grade(template.replace("{}", row[1]), row[0]) != row[2]]


BOXED = r"So \boxed{{}}."

UNITS = r"""
    5 km == 5 ;; 5 km ;; 5km ;; 5\text{ km} ;; 5 \, \mathrm{km} ;; 5 kilometres ;; \text{5 km}
    5 km != 5 m ;; 5\text{ m} ;; 5 \text{ miles} ;; 5 km/h ;; 5 km^2 ;; 5 parsecs ;; 5m ;; \$5 ;; 5\% ;; 6 km
    5 m == 5 ;; 5m ;; 5 \text{ meters} ;; 5\text{m}
    5 m != 5 km ;; 5 mm ;; 5 m/s ;; 5 min ;; 5 million
    5 == 5 m ;; 5\text{ km} ;; 5 apples ;; \$5.00 ;; 5^\circ ;; 5 \text{ red apples in total} ;; 5 \text{ times} ;; 5个
    5 == 5\text{ m/s}^2 ;; 5 \text{ (dollars)} ;; 5 \pmod{7} ;; 5th ;; 5 in ;; 5 \text{ sq. ft.} ;; five ;; 5 €
    15\mbox{ cm}^2 == 15 ;; 15 cm² ;; 15 \text{ square centimeters} ;; 15\,\text{cm}^{2} ;; 15 \text{ cm^2}
    15\mbox{ cm}^2 != 15\text{ cm}^3 ;; 15 \text{ cm} ;; 15\text{ m}^2 ;; 225
    60 mph == 60 \text{ miles per hour} ;; 60 mi/h
    60 mph != 60 km/h ;; 60 miles
    \$36 == 36 ;; 36 \text{ dollars} ;; $36 ;; USD 36 ;; \$36 \text{ per day}
    \$36 != 36 \text{ cents} ;; €36 ;; -\$36 ;; \$36k
    30^\circ C == 30 ;; 30°C ;; 30 degrees Celsius ;; 30^{\circ}
    30^\circ C != 30^\circ F ;; 30 K
    30^\circ != 30 \text{ radians}
    5 apples != 5 oranges
    3 mW != 3 MW
    5 left != 5 right
    5 km to the left != 5 \text{ km to the right}
    5 days before != 5 days after
    5 eggs == 5 \text{ left}
    5 == 5 \text{ third graders} ;; 5\,\mu\text{F} ;; 5 \, \frac{\text{m}}{\text{s}}
    5 m/s != 5 \frac{\text{km}}{\text{h}}
    3 \pmod 7 != 3 \pmod 8
    12\pi \text{ m} == 12\pi ;; 12π meters
    2 hours 30 minutes == 2\text{ hours } 30 \text{ min}
    2 hours 30 minutes != 2 ;; 30 ;; 60 ;; 30 hours 2 minutes
"""
SCALES = r"""
    5 != 5\text{ million} ;; 5 billion ;; 5 thousand dollars ;; 5 dozen ;; 5万 ;; 5 \text{ tenths} ;; 5 squared ;; \$5M
    5 != 5 \text{ or more} ;; \text{at least } 5 ;; \text{not } 5 ;; 5 \text{ and a half} ;; 5 \text{ is wrong} ;; >5
    5 != 5 \text{ less than x} ;; 5 \text{ factorial} ;; 5! ;; 5 pi ;; 5+ ;; \text{negative } 5 ;; 5\text{k} ;; 5‰
    5\text{ million} == 5000000 ;; 5,000,000 ;; 5 \times 10^6 ;; \$5M ;; 5 million people ;; five million
    5\text{ million} != 5 ;; 5 billion
    10\% == 10 ;; 0.1 ;; 10 percent ;; \frac{1}{10} ;; 10.0\%
    10\% != 0.1\% ;; 1000\% ;; 10 kg
    12.5 == 12.5\%
    0.125 == 12.5\%
    0.1 != 0.1\%
"""
VARIABLES = r"""
    9-4t != 5 ;; 9 - 4
    9 - 4 m != 5
    \frac{1}{3}\pi r^2 h != \frac{1}{3}\pi r^2
    \frac{1}{3}\pi r^2 h == \frac{\pi h r^2}{3}
    a + b + c != a + b - c ;; a + b
    3t == t+2t ;; 3 t
    3t != 3 ;; 3s
    2 != 2m ;; 2h ;; 2 x ;; 2\text{x} ;; 2ab ;; 2 ab ;; 2 abc ;; 2i ;; 2e ;; 2\pi ;; 2'' + 1
    \frac12 != \frac12 bh ;; \frac{1}{2} m ;; \frac12 at^2 ;; \frac{1}{2} mg
    \pi(R^2 - r^2) != 0 ;; \pi(r^2 - R^2)
    3R^2 != 3r^2
    f'(x) != f(x) ;; fx
    A^T != A
    \vec{a} \times \vec{b} != \vec{b} \times \vec{a}
    x == 2x - x
    xy == yx ;; x \cdot y
    abc == c \cdot b \cdot a
    |x| != x
    10^{-20}x != 2 \cdot 10^{-20}x
    \sec^2 y == 1 + \tan^2 y
    (a+5)(b+2) == ab + 2a + 5b + 10
    2i == (1+i)^2
"""
WORDS = r"""
    ABC == \text{ABC} ;; abc ;; A B C
    ABC != CBA ;; \text{CBA} ;; (CBA) ;; C B A ;; AB
    AB != BA
    east == \text{East} ;; \textbf{east}.
    east != seat ;; \text{seat} ;; s e a t ;; west ;; \text{not east} ;; east or west
    \text{east} != seat ;; s \cdot e \cdot a \cdot t
    no != on
    NO == \text{No}
    CO != Co ;; \text{Co}
    Aa != AA ;; aa
    AaBb != AABB
    stop != pots
    dog != god
    A-B-C != A-C-B
    1AF != 1FA
    3 R 2 != 2 R 3 ;; 6R
    \text{(C)} == C ;; (c) ;; \textbf{(C)}\ 12 ;; C. Paris ;; \text{Option C}
    \text{(C)} != B ;; (B) 12 ;; (C) or (D) ;; (C) (D) ;; C, D ;; CD
    12 == \textbf{(C) } 12 ;; 12 (C)
    A, C == C, A
    \text{ellipse} == \text{an ellipse}
"""
NOTATION = r"""
    2024-02-29 == 2024/2/29 ;; \text{February 29, 2024} ;; 29 Feb 2024 ;; 29.02.2024 ;; 02/29/2024
    2024-02-29 != 1993 ;; 2024-29-02 ;; 2023-02-28 ;; 2024
    1993 != 2024-02-29
    01/02/2024 != 02/01/2024 ;; \frac{1}{4048} ;; 2/4/2024
    10-20 != -10 ;; 20-30
    3:4:5 == 3 : 4 : 5 ;; 6:8:10
    3:4:5 != 3:5:4 ;; \frac{3}{20} ;; 3:4
    3:4 == \frac34 ;; 3 to 4
    3:4 != 4:3
    9:16 == \frac{9}{16}
    1:0 != 2:0
    4:30 \text{ p.m.} == 4:30 PM ;; 16:30 ;; 4:30 ;; \text{4:30 pm}
    4:30 \text{ p.m.} != 2:15 \text{ p.m.} ;; 4:30 \text{ a.m.} ;; \frac{2}{15} ;; 4
    4:30 != 2:15 ;; \frac{2}{15} ;; 16:30
    12:00 != 1:00
    3 == 3 PM
    52_8 == 52 ;; 52_{8} ;; (52)_8 ;; 52₈ ;; 52_{\text{eight}} ;; 52 \text{ base } 8
    52_8 != 52_6 ;; 42 ;; 52_8 + 0_9
    1A_{16} == 0x1A ;; 1A
    1A_{16} != A
    1.2.3 != 0.36
"""
NUMBERS = r"""
    2500 == 2\,500 ;; 2 500 ;; 2{,}500 ;; 2,\!500 ;; 2,500.00 ;; 2~500 ;; 2'500 ;; 2.5e3 ;; \text{2,500} ;; 50^2
    2500 == 50**2
    502 != 2\,500 ;; 2 500
    5 != 2 3 ;; 2(3) ;; (2)(3) ;; 2\quad 3
    6 == 2(3) ;; (2)(3) ;; 2 x 3 ;; 3! ;; 2 \times 3 = 6
    12 == 2\binom{4}{2}
    1e-5 == 0.00001 ;; 10^{-5} ;; 1 \times 10^{-5} ;; 1e-05 ;; 1E-5 ;; 10⁻⁵ ;; 10^-5
    1e-05 == 0.00001 ;; \frac{1}{100000}
    1e-5 != e - 5 ;; 1e-6 ;; 0 ;; 0.000011
    2e3 == 2000 ;; 2,000
    2e3 != 6e ;; 2
    23 != 2³
    \frac32 == 1\frac12 ;; 1 1/2 ;; 1½ ;; 1.5 ;; 1{,}5
    -\frac32 == -1\frac{1}{2} ;; \frac{-3}{2}
    \frac13 == 0.333333 ;; 0.\overline{3} ;; 0.333\ldots ;; \frac13 \approx 0.33 ;; 0.3333333333333333
    \frac13 != 0.33 ;; 0.333334 ;; 0.3333339 ;; 0.3
    \frac16 == 0.1\overline{6}
    0.3 == 0.30000000000000004
    2 != 2.0000001 ;; 1.9999999
    0.1234567 != 0.1234568 ;; 0.123457
    0.3333333333333333 == 0.333333 ;; \frac13
    1.602e-19 != 1.6024e-19 ;; 1.602e-18
    -2 == \sqrt[3]{-8}
    -3 == 13-16=-3
    .0000672 == 6.72 \times 10^{-5}
    .0000672 != .0000673 ;; 0.000067 ;; 0
    \frac{1}{2^{98}} != \frac{1}{2^{99}}
    \frac{1}{2004!} != \frac{1}{2006!}
    e^{-100} != e^{-101} ;; 0
    100000000000000000000 != 100000000000000000001 ;; 100000000000000000000.5
    1000000 == \frac{2,000,000}{2}
    4 != 4\sqrt(2) ;; 4√2 ;; \pm 4 ;; -4
    \sqrt{18} == 3√2 ;; 3*sqrt(2) ;; \frac{6}{\sqrt2} ;; 18^(1/2)
    1+\sqrt2 == \sqrt{3+2\sqrt{2}}
    \frac12 == \sin 30^\circ ;; \cos(pi/3)
    55 != \sum_{k=1}^{10} k
    \frac{1}{0} != \frac{2}{0}
    \infty == +\infty ;; infinity
    \infty != -\infty
    42 != 41 = 42 ;; 42 = 41 ;; 41 \approx 42
"""
STRUCTURES = r"""
    3,5 == 5, 3 ;; 3 \text{ and } 5 ;; x=3 \text{ or } x=5 ;; \{3,5\} ;; 4 \pm 1 ;; x_1 = 5, x_2 = 3 ;; x = 3, 5
    3,5 != 3.5 ;; 35 ;; 3 ;; 3, 5, 7 ;; (5,3) ;; 3, 3, 5
    1,1,2 != 1,2,2
    100, 200 == 100,200
    2,125 != 125, 2 ;; 2.125
    1,000, 2,000 == 2000, 1000
    42 != 41 \text{ or } 42 ;; 41, 42 ;; 42 \pm 1 ;; (42, 42)
    (1,2) == \left( 1, 2 \right) ;; x=1, y=2 ;; y=2, x=1 ;; (x,y) = (1,2) ;; \langle 1, 2 \rangle ;; 1 < x < 2
    (1,2) != (2,1) ;; [1,2] ;; (1,2] ;; \{1,2\} ;; 2, 1 ;; y=1, x=2 ;; x = 1 \text{ or } x = 2 ;; 1 \le x < 2
    (2,4) != 2, 4
    2, 4 != (2,4)
    (1,234) != 1234
    (2,1) != (3,1) ;; \emptyset ;; (1,2)
    (1,2,3) != (3,2,1) ;; \{1,2,3\}
    (1,2), (3,4) == (3,4), (1,2)
    (1,2), (3,4) != (1,4), (3,2)
    x=1, y=2 == y=2, x=1 ;; (1,2) ;; 1, 2
    x=1, y=2 != x=2, y=1 ;; (2,1) ;; 2, 1
    x=5 == 5 ;; 5 = x ;; x = \frac{10}{2} = 5
    x=5 != y=5 ;; 2x=10 ;; x>5 ;; x \ne 5
    5 == x=5 ;; a+b = 5 ;; f(2) = 5 ;; \text{Area} = 5 ;; x \approx 5 ;; P(X \le 2) = 5
    0 != 3x - y + 13 = 0
    y = 2x + 3 == 2x+3 ;; 2x - y + 3 = 0 ;; f(x) = 3 + 2x
    y = 2x + 3 != y = 2x - 3 ;; x = 2y + 3
    3x - y + 13 = 0 == -6x + 2y = 26
    3x - y + 13 = 0 != 3x + 4y + 14 = 0 ;; 0 ;; 0 = 0
    x + y = 5 != 5 ;; x - y = 5
    y'' + 2y = 0 != y'' + 3y = 0 ;; 0
    x^2 + 1 = 0 != x^2 + 2 = 0
    x \geq 5 == 5 \le x ;; [5, \infty) ;; x >= 5 ;; \{x \mid x \ge 5\}
    x \geq 5 != x > 5 ;; x \le 5 ;; 5 ;; y \ge 5
    (2,3) != x^2 - 5x + 6 < 0
    a < b < c == c > b > a
    a < b < c != a < c < b
    (-\infty, 2) \cup (3, \infty) == x<2 \text{ or } x>3 ;; (3,\infty) \cup (-\infty,2) ;; (-inf, 2) U (3, inf)
    (-\infty, 2) \cup (3, \infty) != (-\infty, 2] \cup [3, \infty) ;; (3, \infty) ;; \mathbb{R}
    (0,9) \cup (9,36) == (0, 36) \setminus \{9\} ;; 0 < x < 36, x \neq 9
    \mathbb{R} == (-\infty, \infty) ;; \text{all real numbers}
    \begin{pmatrix} 1/5 \\ 2 \end{pmatrix} == \begin{bmatrix} 0.2 \\ 2 \end{bmatrix} ;; (\frac15, 2)
    \begin{pmatrix} 1/5 \\ 2 \end{pmatrix} != \begin{pmatrix} 2 \\ 1/5 \end{pmatrix}
    \begin{pmatrix} 1/5 \\ 2 \end{pmatrix} != \begin{pmatrix} 1/5 & 2 \end{pmatrix}
    1, 2, \ldots, n == 1,2,\dots,n
    1, 2, \ldots, n != 1, 2, n
"""
MARKED = r"""
    2 != Answer: 2\sqrt{3} ;; Answer: 2^{10} ;; Answer: 2 + x ;; Answer: 2/3 ;; The answer is 2 million. ;; #### 2x
    2 != Answer: 2 sin x ;; Answer: 2 to the power of 10 ;; The answer is 2 out of 3. ;; Answer: 2 apples and 3 pears
    2 != The answer is the square root of 2. ;; The answer is 2 and a half. ;; Answer: $2$ $\pi$ ;; Answer: 2, 3
    5 != Answer: 5!
    7-3\sqrt{2} == **Answer:** 7 - 3√2 ;; Answer: $7-3\sqrt2$. ;; The answer is 7 - 3*sqrt(2), as we saw in step 2.
    34 == <answer>34</answer> ;; <answer> $34$ </answer> Check: 30 + 4. ;; <answer>So she has 34 eggs.</answer>
    34 == <answer>\boxed{34}</answer> ;; Answer: 12⏎Wait, no.⏎Answer: 34 ;; ✅ Final Answer: **34** ;; **Answer: 34**
    34 == ### Final Answer⏎⏎\[⏎34⏎\] ;; The answer is 34 because 2 x 17 is. ;; 5 + 29⏎#### 34 ;; 答案是34。 ;; \boxed 34
    34 == The final answer is $12$. I hope it is correct. Wait, no. \boxed{34} ;; \boxed{12}⏎No.⏎Answer: 34 ;; \fbox{34}
    34 == The answer is 12. Wait, no, it is 34. ;; \boxed{34}⏎The answer is correct, by step 2. ;; The answer is 34!
    34 == \boxed{34}, as asked, in \boxed{}. ;; \boxed{12}. Wait, no. \boxed{34} ;; \boxed{34}⏎⏎\boxed{34}
    34 == x = \boxed{17}, and so the total is \boxed{34}. ;; The answer is 34.⏎⏎Let me know if step 2 is unclear.
    34 == Answer: 34 (2 boxes of 17) ;; Answer: Let us think.⏎First 17.⏎Twice that makes 34. ;; The answer is: $34.
    34 == #### 1. Add⏎We get 34 in all. ;; **Answer:** Janet has **34 eggs** after 2 days. ;; \textbf{Answer:} 34
    34 == The answer is approximately 34. ;; Answer: 34 dollars for 2 days
    34 == <answer>12</answer> No: <answer>34</answer>
    34 == {"answer": "34"} ;; \boxed{34}⏎We check our answer: 2 x 17. ;; \boxed{34}⏎If it is 3 days, the answer is 51.
    3.5 == The answer is 3,5.
    12 != The final answer is $12$. I hope it is correct. Wait, no. \boxed{34} ;; \boxed{12}⏎No.⏎Answer: 34
    12 != The answer is 12. Wait, no, it is 34. ;; \boxed{12} and then \boxed{3 ;; 12 <answer>34</answer>
    42, 41 == \boxed{41} and \boxed{42} ;; $x = \boxed{41}$ or $x = \boxed{42}$ ;; Answer:⏎- x = 41⏎- x = 42
    \frac12 == \boxed{\frac12} or \boxed{0.5} ;; \boxed{\frac12}, or 0.5. ;; Answer: 0.5 (50%)
    \frac13 == \boxed{\frac13}. The answer is approximately 0.33.
    B == The answer is (B). ;; Answer: B ;; The answer is B because of 2. ;; **Answer: B) Paris** ;; B
    B != Answer: A or B ;; Answer: B or C ;; The answer is not B. ;; Answer: Both
    east == The answer is east. ;; Answer: East ;; <answer>east</answer>
    yes != \boxed{yes}⏎Answer: no
    5 km != Answer: 5 m ;; The answer is 5 miles. ;; It is 5 m long.
    4:30 pm == The answer is 4:30 p.m. ;; She arrives at 4:30 PM.
    2024-02-29 == The answer is February 29, 2024. ;; It was on 2024-02-29.
"""
REMARKS = r"""
    18 == The answer is 18; see step 2 ;; The answer is 18 - see step 2. ;; The answer is 18, not 20. ;; Answer: 18 😊
    18 == The answer is 18 eggs after 3 days. ;; Answer: 18 miles in 2 hours ;; Final answer - 18 ;; <result>18</result>
    18 == The answer is 18. She actually sells 9. ;; The answer is 18. Option 20 is incorrect, as it counts 10 eggs.
    18 == \boxed{18}⏎**Answer:** Hence, Mr. Lee has 18 sheep.
    18 == With 3 or 4 players the total is 18. ;; Answer:⏎1. Add 9 and 9.⏎2. The total is 18.
    18 == \boxed{18}⏎Answer: B ;; \boxed{18}⏎**Final Answer:** See above. ;; \boxed{18}⏎In cents, the answer is 1800.
    18 == \boxed{18}⏎The other answer is -3. ;; \boxed{18}⏎Without the muffins the answer would be 26.
    18 != The answer is 18 from 50. ;; Answer: 18 - price ;; The answer is 18, not 17, or maybe 19.
    18 != The answer is 18. Actually, it is 19. ;; The answer is 18. That is wrong: it is 19.
    18 != \boxed{18}⏎Wait, no. Answer: none ;; \boxed{18}⏎On reflection, the answer is 19.
    3.14 == The answer is 3.14 to 2 decimal places.
    \frac13 == \boxed{\frac13} or 0.33 ;; \boxed{\frac13}⏎As a decimal, the answer is 0.333.
    \frac13 != \boxed{\frac13} or 0.25
    B == \boxed{B}⏎The answer is 18. ;; The correct option is B. ;; Answer: B⏎Option A is incorrect, since 3 is odd.
    B != \boxed{B}⏎The answer is C. ;; \boxed{B}⏎The answer is (C) 12. ;; \boxed{B}⏎The answer is C or D.
"""
HEDGED = r"""
    42 != It is 41 or 42 ;; It is 42 or 41. ;; The answer is 41 or 42. ;; The answer is 42 or 41. ;; We count 40, 41, 42
    42 != \boxed{41} or \boxed{42} ;; \boxed{41}\boxed{42} ;; \boxed{41}, or maybe it is \boxed{42} ;; \boxed{42} or 41
    42 != It could be 41, or it could be 42. ;; It is 41. Or maybe 42. ;; It is between 41 and 42. ;; It is 41-42.
    42 != It is not 42. ;; The answer is not 42. ;; It is more than 42. ;; It is 42 or more. ;; 40 41 42 ;; It is 41/42.
    42 != The answer is 41 or the answer is 42. ;; Answer: 42⏎Or maybe 41. ;; <answer>41</answer><answer>42</answer>
    42 != <answer>41⏎42</answer> ;; Answer: 42 (or 41) ;; The answer is 42, maybe 41. ;; It is 41, maybe 42.
    42 != Answer: 42⏎41 ;; The answer is at least 42. ;; Answer: 42 if n is even, 41 otherwise ;; x = 41, x = 42
    42 != It is -42. ;; It is 0.42. ;; It is 42 million. ;; It is \sqrt{42}. ;; It is $2^{42}$. ;; It is negative 42.
    42 == 42 ;; So it is 42 ;; She has 6 boxes, so she has 42 eggs. ;; 6 * 7 = 42 ;; She pays $42 in total. ;; **42**
    42 == 6 boxes x 7 = 42 eggs ;; Thus $x = 42$. ;; After 3 days, 42 are left. ;; She has **42** eggs after 3 days.
    42 == So we get⏎\[⏎6 \times 7 = 42⏎\] ;; She spends $2 + $40 = $42. ;; It takes 42 minutes.⏎Hope that helps!
    42 == 所以一共有42个。 ;; It is 42 (six times 7). ;; - Total: 42 ;; He makes a profit of $42 a day.
"""


@pytest.mark.parametrize(
    "cases",
    [UNITS, SCALES, VARIABLES, WORDS, NOTATION, NUMBERS, STRUCTURES],
    ids=["units", "scales", "variables", "words", "notation", "numbers", "structures"],
)
def test_a_boxed_answer_is_told_from_a_near_miss(cases):
    assert wrong_verdicts(cases, BOXED) == []


@pytest.mark.parametrize("template", ["Answer: {}", "<answer>{}</answer>", "The final answer is ${}$."])
def test_every_mark_gives_the_verdict_of_a_box(template):
    cases = UNITS + SCALES + VARIABLES + WORDS + NOTATION + NUMBERS + STRUCTURES
    assert wrong_verdicts(cases, template) == []


def test_the_whole_answer_that_the_response_ends_on_is_graded():
    assert wrong_verdicts(MARKED) == []


def test_a_remark_on_the_answer_does_not_replace_it():
    assert wrong_verdicts(REMARKS) == []


@pytest.mark.parametrize(
    ("question", "answer", "expected"),
    [
        ("How many dozens of eggs does she eat?", r"\boxed{7 \text{ dozen}}", 1),
        ("How many dozen eggs does she eat?", "The answer is 7 dozen eggs.", 1),
        ("Give the cost in millions of dollars.", r"\boxed{\$7 \text{ million}}", 1),
        ("How many dozen eggs does she eat?", r"\boxed{7 \text{ million}}", 0),
        ("She buys 2 dozen. How many eggs does she eat?", r"\boxed{7 \text{ dozen}}", 0),
    ],
)
def test_a_scale_word_is_a_unit_only_if_the_question_counts_in_it(question, answer, expected):
    assert math.reward(replace(sample(answer, "7"), rendered_prompt=question)) == expected


def test_an_answer_counts_only_if_it_is_not_hedged():
    assert wrong_verdicts(HEDGED) == []


@pytest.mark.parametrize(
    ("response", "label", "expected"),
    [
        ("", "42", 0),
        ("1" * 6000, "1", 0),
        (r"\boxed{25}", "025", 1),
        (r"\boxed{142}", 142.0, 1),
        (r"\boxed{0}", 0, 1),
        (r"\boxed{0.00005}", 5e-5, 1),
        (r"\boxed{5}", r"$\frac{10}{2}$", 1),
        (r"\boxed{0.5}", ["3", r"\frac12"], 1),
        (r"\boxed{4}", ["3", r"\frac12"], 0),
        (r"\boxed{5}", r"Since 2 + 3 = 5, it is $\boxed{5}$.", 1),
        (r"\boxed{5}", "2 + 3 = 5\n#### 5", 1),
        (r"\boxed{2}", "2 + 3 = 5\n#### 5", 0),
        ("Give the answer as a percentage: 33.333...%, or 33%\n#### 33", "33", 1),
        ("Give the answer as a percentage: 20%\n#### 21", "20", 0),
        ("#### 1\nThe answer is 42.", "42", 1),
        (r"\boxed{12^{\mathrm{th}} grade}", "12", 1),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_label_is_a_number_a_text_a_list_or_a_worked_solution(response, label, expected):
    assert grade(response, label) == expected


def spellings(number):
    """Ways to write a fraction whose denominator is a power of ten."""
    decimal = f"{float(number):,.3f}"
    return [
        decimal,
        decimal.replace(",", ""),
        decimal.replace(",", r"\,"),
        decimal.replace(",", "{,}").replace("-", "\u2212"),
        f"{int(number * 1000)}e-3",
        rf"{int(number * 1000)} \times 10^{{-3}}",
        rf"\frac{{{number.numerator}}}{{{number.denominator}}}",
    ]


@quick
@given(st.integers(-(10**9), 10**9), st.integers(-2, 2), st.randoms(use_true_random=False))
def test_two_spellings_are_equal_only_if_their_numbers_are(thousandths, error, chance):
    label = chance.choice(spellings(Fraction(thousandths, 1000)))
    answer = chance.choice(spellings(Fraction(thousandths + error, 1000)))
    template = chance.choice([BOXED, "Answer: {}", "<answer>{}</answer>", "So it is ${}$.", "#### {}"])
    assert grade(template.replace("{}", answer), label) == (error == 0)


@quick
@given(st.text("abcdehmst", min_size=1, max_size=2), st.integers(2, 99), st.sampled_from(["{}{}", "{} + {}", "{}^{}"]))
def test_no_variable_is_dropped(letters, number, form):
    assume(letters not in ("cm", "mm", "ms", "dm", "cc", "ha", "st", "th", "am"))
    assert grade(rf"\boxed{{{number}}}", form.format(number, letters)) == 0
    assert grade(rf"\boxed{{{form.format(number, letters)}}}", str(number)) == 0


PIECES = [
    *r"\boxed{ } { ( ) [ ] $ \frac \text{ \{ ^ _ , . : = < - % 1 0 x or Answer: <answer> #### ** km".split(),
    " ",
    "\n",
]


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(PIECES), max_size=12))
def test_nonsense_scores_0_and_raises_nothing(pieces):
    assert grade("".join(pieces), "42") == 0


@pytest.mark.parametrize("piece", ["1", "(", r"\(", r"\boxed{", "\n", "The answer is correct. "])
def test_a_response_that_repeats_itself_scores_0_in_time(piece):
    assert grade(piece * 20000, "42") == 0
    assert grade(rf"\boxed{{{piece * 20000}}}", "42") == 0
    assert grade(f"Answer: 1{piece * 20000}2", "42") == 0


def test_an_answer_that_takes_too_long_is_a_failure_and_not_a_0(monkeypatch):
    monkeypatch.setattr(math, "SECONDS", 1)
    with pytest.raises(TimeoutError, match="gave up"):
        grade(r"\boxed{9^{9^{9^9}}}", "42")


def test_the_references_score_1_and_their_near_misses_0(real):
    """All of MATH-500. Of GSM8K a fixed part, and every row whose label or wording is of a kind that has misled it."""
    rows = read(real / "data/gsm8k/test.jsonl") + read(real / "data/gsm8k/train.jsonl")
    tricky = [row for row in rows if "answer" in row["answer"].lower() or not row["answer"].split()[-1].isdecimal()]
    assert len(tricky) > 100
    assert disagreements(read(real / "data/math500/math500_test.json") + rows[::100] + tricky) == []


def test_the_verdicts_on_two_models_answers_are_the_examined_ones(real):
    files = [read(real / f"data/math500/math500_{name}_answers.json") for name in ("gpt", "qwen3")]
    assert [len(rows) - len(disagreements(rows)) for rows in files] == [481, 299]
