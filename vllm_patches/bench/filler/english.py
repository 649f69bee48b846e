"""English paragraphs, with a blank line between them."""

TEXT = """
Bread made with a sour starter takes most of two days. The baker mixes flour and water in the evening and
leaves the bowl under a cloth. By morning the surface is covered in bubbles and smells faintly of apples. Salt
goes in next, and the dough is folded every half hour until it holds its shape. A cold night in the larder
deepens the flavour and makes the loaf easier to handle. The oven must be very hot, with a tray of water on
the lowest shelf. Steam keeps the crust soft for long enough to let the bread rise. A finished loaf sounds
hollow when it is tapped underneath. It should cool for at least an hour before anyone cuts it, although few
households manage to wait.

Swifts arrive in the first week of May and are gone again before the end of August. They feed, drink and even
sleep on the wing, and a young bird may not land for two years. Their legs are so short that they cannot perch
on a wire as swallows do. Most pairs nest under loose roof tiles and return to the same gap every summer.
Modern building work tends to seal such holes, so their numbers have been falling. Some builders now set
hollow bricks high in the walls to make up for the loss. In wet weather the chicks grow cold and still, and
can last for days without food. On warm evenings the adults chase each other round the chimneys in screaming
parties.

A dry stone wall is held together by nothing but its own weight. The builder digs a shallow trench and lays
the largest stones in two rows. Each course leans slightly inwards, and the space between the faces is packed
with rubble. Long stones are set right through the wall at knee height to tie the sides together. A good
worker is said never to pick up the same stone twice. About three metres can be finished in a day if the
material lies close at hand. Frost and sheep do most of the damage, and a gap that is left alone soon widens.
Wrens, toads and weasels all make their homes in the crevices. With a little care such a wall will stand for
well over a century.

The community choir rehearses on Thursday evenings in a school gymnasium. Nobody has to audition, and about
half of the members cannot read music. The conductor teaches each part by singing it, then lets the sections
try it together. Tenors are always scarce, so several women have agreed to join them. Tea is served at eight,
and the second hour is usually the more productive. There are two concerts a year, one of them outdoors. Last
summer a gust of wind carried the pianist's pages into a duck pond, and she finished the piece from memory.
Subscriptions pay for the heating and for the hire of scores. Whatever is left over goes towards a coach trip
to the seaside in September.

Glaciers form where more snow falls in winter than melts in summer. Over many years the lower layers are
squeezed until the air is forced out and the ice turns blue. Under its own weight the whole mass then creeps
downhill, faster in the middle than at the edges. Rocks frozen into its base scrape the valley into a broad
trough. Where the slope steepens, the surface splits into crevasses that fresh snow can hide completely. The
streams that run from the snout are milky with powdered stone. Farmers far below depend on that water during
the driest months. Old photographs show how far the ice has retreated, and birch trees now grow where climbers
once put on their ropes.

Paper was made by hand from linen rags long before anyone thought of using wood. The rags were sorted, soaked
and beaten to a pulp by hammers driven from a water wheel. A worker dipped a wire frame into the vat and shook
it gently to mat the fibres. Each wet sheet was turned out on to felt, and the pile was squeezed in a screw
press. The sheets then hung in an airy loft for about a week. A bath of gelatine stopped ink from spreading
through them. Mills marked their goods with a small figure of bent wire, which shows when the page is held to
the light. Books printed on such paper are often in better condition than those made much later.

A bicycle chain lasts much longer if it is kept clean. Grit mixes with old oil to form a paste that wears away
the pins. As they wear, the chain grows longer and begins to damage the teeth of the sprockets. A cheap steel
gauge will show when the time has come to replace it. After a wet ride it is enough to run the links through a
dry rag. One drop of oil on each roller is plenty, and any excess should be wiped away. Brake blocks deserve a
glance at the same time, since they vanish quickly in winter. Tyres lose a little air every week even without
a puncture. Ten minutes of attention each weekend prevents most breakdowns at the roadside.

Salt has been gathered on the southern marshes for as long as records exist. At spring tides the sea is let
into a chain of shallow clay ponds. Sun and wind thicken the brine as it moves slowly from one to the next. In
the last pond the crystals sink, and are drawn to the bank with long wooden rakes. On still afternoons a
delicate crust forms on the surface, and this fetches the highest price. A single thunderstorm can undo the
work of a fortnight. During the winter the workers mend the banks and clear the channels of weed. Wading birds
crowd the outer ponds, where tiny shrimps tint the water pink. Tourists now bring in almost as much money as
the harvest does.

The night train leaves shortly after ten and reaches the mountains at dawn. Each compartment has two bunks, a
folding table and a basin hardly larger than a soup plate. An attendant collects the tickets and asks what
passengers would like for breakfast. Around two in the morning the carriages are divided, with a jolt that
wakes light sleepers. The front half continues north while the rest turns towards the coast. Regular
travellers bring earplugs and ask for a berth away from the wheels. The service was nearly withdrawn some
years ago, but a petition saved it. It is now so popular in the walking season that places sell out months
ahead. Dogs may travel for a small cleaning fee.

Tomatoes need more warmth than most gardeners expect. Seed sown on a windowsill in March gives sturdy plants
by the time the frosts are over. They should be set deep in the soil, because the buried stem puts out extra
roots. Tall kinds are tied to canes, and their side shoots are pinched out every few days. Uneven watering
makes the skins split, so a little each morning is best. Once the first fruit has formed, a weekly feed helps
the rest to swell. Blight spreads in damp weather and can blacken a whole row within days. Any fruit that is
still green in October will ripen in a drawer beside a banana. Failing that, it makes a very good chutney.

An octopus has no bones and can pass through any hole that is larger than its beak. Most of its nerve cells
lie in its arms, which seem to explore on their own. The suckers can taste whatever they touch. Although the
animal is thought to be colour-blind, it matches its background in less than a second. Keepers in aquariums
give it jars to unscrew so that it does not grow bored. Several have been caught leaving their tanks at night
to visit the crabs next door. The female guards her eggs for months without eating and dies soon after they
hatch. Few kinds live for more than two years, which makes their cleverness all the more puzzling to those who
study them.

The hill farm brings its sheep down for shearing in the last week of June. Gathering takes two days, with four
dogs and as many neighbours as can be spared. The fleeces must be dry, so everyone watches the forecast
anxiously. A skilled shearer needs under two minutes for each ewe and takes the wool off in one piece.
Children roll the fleeces and tread them into sacks taller than themselves. The price of coarse wool hardly
covers the cost of the work. Some of it goes into carpets, and some is sold as insulation for lofts. Lambs
often fail to recognise their shorn mothers, and the valley is noisy until nightfall. The helpers are paid
with a large supper in the barn.

Early maps of the coast were drawn from the deck of a moving ship. The surveyor took bearings on headlands and
guessed the distance sailed between them. Depths were found with a lead weight, hollowed underneath and filled
with tallow to bring up a sample of the bottom. Errors were copied from one chart to the next for generations.
One island that never existed was still being printed within living memory. Accurate timepieces finally made
it possible to fix a position far from land. Today aircraft measure the shallows with lasers in a single
afternoon. Even so, sandbanks shift after every gale, and local pilots trust their own eyes more than any
printed sheet.

A potter begins by kneading the clay to drive out pockets of air. The lump is thrown on to the wheel and
pressed with wet hands until it runs true. Beginners may spend weeks on this step alone. The walls are then
drawn up between finger and knuckle, a little thinner at each pass. After a day of drying the pot is firm
enough to have its foot trimmed and a handle attached. The first firing leaves it hard but porous, ready to
soak up the glaze. Colours change so much in the kiln that every recipe is tested on small tiles. The door
stays shut for two days while everything cools. Even experienced makers expect to lose one piece in ten.

The open-air swimming pool was dug by unemployed miners and is fed by a spring. Its water is never warm, even
at the height of summer. A small group of regulars swims every morning of the year, breaking the ice if
necessary. They keep a notebook of temperatures in a tin beside the steps. The wooden changing huts are
repainted each April in red and yellow. For a time the council planned to fill in the basin and build a car
park. Residents formed a society, took over the lease and learned to repair the pumps themselves. On hot
weekends the queue now stretches past the bowling green. The kiosk sells more hot chocolate than ice cream,
whatever the season.

Coffee grows best on cool tropical slopes, often in the shade of taller trees. The fruit ripens unevenly, so
pickers return to the same bush several times. Each red cherry holds two seeds in a layer of sweet pulp. These
are washed and spread on raised beds, where they are turned by hand until dry. At this stage the beans are
green and smell rather like hay. Roasting takes about a quarter of an hour and is judged partly by ear, since
the beans crack as they expand. A darker roast tastes more bitter but is no stronger. The flavour fades within
weeks, and much faster after grinding. For that reason careful buyers take home only a small bag at a time.

Beavers were released on the upper river after an absence of four centuries. Within a year they had felled
dozens of willows and built their first dam. The pond behind it soon filled with frogs, dragonflies and young
trout. Villages downstream have noticed that floods now arrive later and rise less sharply. Not every
landowner is pleased, because low fields stay wet and fruit trees are sometimes gnawed. A warden wraps
valuable trunks in wire and lays pipes through dams that grow too high. The animals are shy and come out
mainly at dusk. Visitors who sit quietly on the bank may hear the slap of a tail. Most see only pale chips of
wood and a trail through the mud.

A violin is assembled from about seventy pieces of wood. The front is carved from spruce, which is light and
stiff, and the back from maple. Both are seasoned for years before a tool touches them. The maker thins each
plate with tiny planes, tapping it and listening as the work goes on. Animal glue is used throughout, so that
a repairer can open the joints without harm. A small post, wedged upright inside, carries the vibration from
front to back. Moving it by the width of a hair alters the tone. Varnishing takes longer than all the carving,
as every coat must dry in daylight. In blind trials, players often prefer new instruments to famous old ones.

The weekly market sets up before sunrise in the square behind the church. Pitches pass from parent to child,
and the fishmonger's family has held the same corner for five generations. Early customers are mostly cooks,
who want first choice and do not argue about prices. By mid-morning the aisles are blocked with prams and
people exchanging news. One stall sells nothing but buttons, and another sharpens knives while their owners
shop. An inspector walks round with a case of brass weights to test the scales. Bargains appear after one,
when nobody wants to load soft fruit back into a van. The sweepers follow, and by three there is no sign that
anything happened.

Thunderclouds begin as columns of warm air rising from sunlit ground. As the air climbs it cools, and its
moisture condenses into a heap of brilliant white. The top may reach a height of twelve kilometres before it
spreads into the shape of an anvil. Inside, hailstones and ice crystals collide and become electrically
charged. A flash heats the air so suddenly that it expands with a bang. The sound covers a kilometre in about
three seconds, which gives an easy way to judge the distance. A cold gust often arrives just ahead of the
rain. Walkers should leave ridges early and keep away from solitary trees. Most such storms wear themselves
out in under an hour.

The puppet theatre seats sixty people in what used to be a coal barge. Its figures are carved from lime wood
and hang from as many as fourteen strings. The operators stand on a bridge above the stage and see their
characters only from overhead. It takes about three years to learn to make one walk convincingly. Costumes are
cut from old silk scarves, since heavier cloth would spoil the movement. Afternoon shows are for children,
while the evenings are given to ghost stories and short operas. When another boat passes, the whole cast sways
a little. Audiences often swear that the painted faces changed expression. In summer the company unties its
ropes and tours the canals.

Moss has no roots and takes all its water through its leaves. In a drought it shrivels and appears dead, yet
it turns green within minutes of a shower. It can grow on bare rock, where it traps dust and slowly makes the
first soil. A single cushion may shelter thousands of animals too small to see. The kind that forms bogs holds
twenty times its own weight in water. Because it is also mildly antiseptic, it was once collected for dressing
wounds. Dead layers build up as peat at about a millimetre a year. Some gardeners spend a great deal on
removing moss from their lawns. Others weed out the grass with tweezers and sweep the green carpet every
morning.

The chess club meets in the back room of a hotel near the station. Its oldest member is over ninety, and its
strongest is still at school. Friendly games are played quickly and with a good deal of talk. League matches
are another matter, and may last until the landlord turns out the lights. The club owns a dozen wooden sets,
most of which include a piece borrowed from somewhere else. Newcomers are advised to study endings first,
advice that they always ignore. Once a year a visiting master takes on everybody at the same time, strolling
from board to board. Anyone who holds her to a draw has their name painted on a panel. There is still plenty
of room on it.

Thatched roofs are laid from the eaves upwards in overlapping bundles. Water reed is cut in winter, when the
leaves have dropped and the stems are hard. The thatcher fixes each layer with hazel rods and beats the ends
into line with a ridged bat. A steep pitch matters more than thickness, because rain must run off before it
can soak in. Only the outer few centimetres ever become wet. The ridge wears out first and is renewed about
every twelve years. Many craftsmen finish it with a straw pheasant or hare as a signature. Such houses stay
cool in summer and hold their heat well in winter. Insurers worry about sparks, and insist that the chimney is
swept regularly.

A rope is made by twisting fibres one way and the resulting strands the other. The two twists pull against
each other, which is why the whole does not come undone. The old ropewalks were sheds a quarter of a mile
long. Spinners went backwards down them with hemp wound round their waists. Tar kept out the wet, but it made
the rope stiff and a little weaker. Synthetic fibres have since taken over almost everywhere. Bell ringers
still prefer flax, because it hardly stretches.

Hedgehogs travel about two kilometres in a night, mostly along the edges of lawns. They eat beetles,
caterpillars and whatever has been left out for the cat. Solid fences cut their territory into pieces that are
too small to live on. A hole the size of a saucer is enough to let them through. In November they build a nest
of dry leaves and let their bodies cool. Bonfires should therefore be moved before they are lit. The young are
born with soft white spines.

Glass for blowing is kept molten in a furnace that never goes out. The maker gathers a lump on the end of an
iron pipe and turns it constantly. One short breath is enough to start the bubble. Wet newspaper, folded into
a pad, is still the favourite tool for shaping. Colour comes from powdered metals, with cobalt for blue and
gold for red. Every piece must cool slowly overnight, or it will crack within days. Beginners usually go home
with a paperweight.
"""
